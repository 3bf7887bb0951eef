"""Named arrays in .npz files."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Mapping

import numpy as np

from onnxsmith.diagnostics import VerificationError
from onnxsmith.ir.tensors import Array


def read_arrays(path: str | os.PathLike[str]) -> dict[str, Array]:
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
        message = f"cannot read arrays from {path}: {error}"
        fix = "write the inputs by name: numpy.savez(path, **inputs)"
        raise VerificationError("cannot-compare", message, fix=fix) from None


def write_arrays(path: str | os.PathLike[str], arrays: Mapping[str, object]) -> None:
    """As `numpy.savez`, which cannot take an array named "file"."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in arrays.items():
            array = np.asarray(value)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array.astype(str) if array.dtype == object else array)
