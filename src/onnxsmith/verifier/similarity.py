"""How alike two outputs are, in the terms that embeddings and classifiers are judged by."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from onnxsmith.ir import DataType
from onnxsmith.verifier.tolerance import are_floats_of_one_shape


class Similarity(NamedTuple):
    """Each figure is None where it means nothing."""

    cosine: float | None = None
    label_agreement: float | None = None


def similarity(want: object, got: object) -> Similarity:
    if not (isinstance(want, np.ndarray) and isinstance(got, np.ndarray)):
        return Similarity()
    is_alike = (want.shape, want.dtype) == (got.shape, got.dtype)
    if not (is_alike or are_floats_of_one_shape(want, got)) or not want.size:
        return Similarity()
    if not DataType.from_numpy(want.dtype).is_floating_point():
        return Similarity(label_agreement=float(np.mean(want == got)))
    a, b = (x if x.itemsize >= 4 else x.astype(np.float32) for x in (want, got))
    has_labels = a.ndim and a.shape[-1] > 1
    agreement = float(np.mean(a.argmax(-1) == b.argmax(-1))) if has_labels else None
    finite = np.isfinite(a) & np.isfinite(b)
    a, b = a[finite].astype(np.float64), b[finite].astype(np.float64)
    with np.errstate(all="ignore"):
        cosine = a @ b / (np.linalg.norm(a) * np.linalg.norm(b))
    return Similarity(float(np.clip(cosine, -1, 1)) if np.isfinite(cosine) else None, agreement)
