"""The options `target` and `precision`."""

from __future__ import annotations

from onnxsmith.diagnostics import RewriteError

TARGETS = ("onnx", "onnxruntime")
PRECISIONS = ("fp16", "int8", "int4")
_BLOCKS_SINCE = 21  # DequantizeLinear with a scale for each block


def check_deployment(
    target: str,
    precision: str | None,
    opset_version: int | None,
    max_drift: float | None = None,
    *,
    inline: bool = True,
    optimize: bool = True,
) -> None:
    if target not in TARGETS:
        raise _refusal(f"target must be one of {', '.join(TARGETS)}, not {target!r}")
    if precision not in (None, *PRECISIONS):
        raise _refusal(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    if max_drift is not None and not (isinstance(max_drift, int | float) and max_drift >= 0):
        raise _refusal(f"max_drift must be a number from 0 up, not {max_drift!r}")
    if max_drift is not None and not precision:
        raise _refusal("max_drift limits what a precision changes, and none is given")
    if (precision or target != "onnx") and not optimize:
        raise _refusal("a target or a precision needs the optimizer")
    if precision and not inline:
        raise _refusal("a precision cannot be applied to a model that keeps its functions")
    least = least_opset(target, precision)
    if target == "onnx" and (opset_version or least) < least:
        raise _refusal(f"{precision} needs opset {least} or newer, or the target onnxruntime")


def least_opset(target: str, precision: str | None) -> int:
    """The opset that a model is raised to, unless the caller names one."""
    if target == "onnxruntime":
        from onnxsmith.optimizer import runtime_fusions

        return runtime_fusions.OPSET
    return _BLOCKS_SINCE if precision in ("int8", "int4") else 0


def _refusal(message: str) -> RewriteError:
    return RewriteError("bad-deployment-option", message)
