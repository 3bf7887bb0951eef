"""Covariance and numerical gradients, whose kernels in torch need sizes as plain numbers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from onnxsmith.exporter.operators.registry import aten, decomposes
from onnxsmith.exporter.torch_internals import torch

Spacing: TypeAlias = float | torch.Tensor  # a step, or the coordinates along an axis


@decomposes(aten.cov)
def cov(
    x: torch.Tensor,
    *,
    correction: int = 1,
    fweights: torch.Tensor | None = None,
    aweights: torch.Tensor | None = None,
) -> torch.Tensor:
    rows = x if x.dim() == 2 else x.reshape(1, x.numel())
    weights = rows.real.new_ones(rows.shape[1])
    for given in (fweights, aweights):
        weights = weights if given is None else weights * given
    total = weights.sum()
    deviations = rows - (rows * weights).sum(1, keepdim=True) / total
    if (fweights is None) != (aweights is None):  # a lone observation is its own mean, exactly
        deviations = deviations * (rows.shape[1] != 1)
    bias = correction if aweights is None else correction * (weights * aweights).sum() / total
    return (deviations @ (deviations * weights).mH / (total - bias).clamp(min=0)).squeeze()


@decomposes(aten.corrcoef)
def corrcoef(x: torch.Tensor) -> torch.Tensor:
    covariance = cov(x)
    if covariance.dim() == 0:
        return covariance / covariance
    spread = covariance.diagonal().real.sqrt()
    ratios = covariance / spread[:, None] / spread
    if ratios.is_complex():
        return torch.complex(ratios.real.clamp(-1, 1), ratios.imag.clamp(-1, 1))
    return ratios.clamp(-1, 1)


@decomposes(aten.gradient)
def gradient(
    x: torch.Tensor,
    *,
    spacing: Spacing | list[Spacing] | tuple[Spacing, ...] | None = None,
    dim: int | Sequence[int] | None = None,
    edge_order: int = 1,
) -> list[torch.Tensor]:
    listed = [dim] if isinstance(dim, int) else dim
    axes = range(x.dim()) if listed is None else listed
    if not isinstance(spacing, list | tuple):
        spacing = [1 if spacing is None else spacing] * len(axes)
    if edge_order not in (1, 2) or len(spacing) != len(axes):
        return NotImplemented  # for torch to reject
    return [
        _slopes(x.movedim(axis, -1), step, edge_order).movedim(-1, axis)
        for axis, step in zip(axes, spacing)
    ]


def _slopes(y: torch.Tensor, spacing: Spacing, edge_order: int) -> torch.Tensor:
    """Along the last axis, those of the parabola through each point and its two neighbours."""
    if not isinstance(spacing, torch.Tensor):
        inner = (y[..., 2:] - y[..., :-2]) / 2 / spacing
        first, last = y[..., :2].diff() / spacing, y[..., -2:].diff() / spacing
    else:
        gaps = spacing.diff()
        chords = y.diff() / gaps
        before, after = gaps[:-1], gaps[1:]
        inner = (chords[..., :-1] * after + chords[..., 1:] * before) / (before + after)
        first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:  # a parabola's chord has the mean of the slopes at its ends
        first, last = 2 * first - inner[..., :1], 2 * last - inner[..., -1:]
    return torch.cat([first, inner, last], -1)
