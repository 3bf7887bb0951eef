"""The precisions that a model can be quantized to."""

from __future__ import annotations

from onnxsmith.diagnostics import RewriteError

INTEGER_BITS = {"int8": 8, "int4": 4}
PRECISIONS = ("fp16", *INTEGER_BITS)


def check_precision(precision: str | None, max_drift: float | None = None) -> None:
    if precision not in (None, *PRECISIONS):
        raise bad_option(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    if max_drift is None:
        return
    if not (isinstance(max_drift, int | float) and max_drift >= 0):
        raise bad_option(f"max_drift must be a number from 0 up, not {max_drift!r}")
    if not precision:
        raise bad_option("max_drift limits what a precision changes, and none is given")


def bad_option(message: str) -> RewriteError:
    return RewriteError("bad-deployment-option", message)
