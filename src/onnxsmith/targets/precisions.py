"""The precisions that a model can be quantized to."""

from __future__ import annotations

import os
from numbers import Real
from pathlib import Path

from onnxsmith.diagnostics import RewriteError

INTEGER_BITS = {"int8": 8, "int4": 4}
PRECISIONS = ("fp16", *INTEGER_BITS)
ACTIVATIONS = ("dynamic", "static", "float")
# The words that `calibration` takes in place of data.
SAMPLE, NO_CALIBRATION = "sample", "none"


def check_precision(precision: str | None, max_drift: float | None = None) -> None:
    if precision not in (None, *PRECISIONS):
        raise bad_option(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    if max_drift is None:
        return
    if not (isinstance(max_drift, Real) and max_drift >= 0):
        raise bad_option(f"max_drift must be a number from 0 up, not {max_drift!r}")
    if not precision:
        raise bad_option("max_drift limits what a precision changes, and none is given")


def is_word(calibration: object) -> bool:
    return isinstance(calibration, str) and calibration in (SAMPLE, NO_CALIBRATION)


def needs_preprocessor(path: str | os.PathLike[str]) -> bool:
    """Whether a `calibration` of this name is raw data, and not a word or the model's inputs."""
    return not is_word(path) and Path(path).suffix.lower() != ".npz"


def bad_option(message: str, fix: str | None = None) -> RewriteError:
    return RewriteError("bad-deployment-option", message, fix=fix)
