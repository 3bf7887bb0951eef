"""Time exported models on real data, beside the best that ONNX Runtime's own tools make.

Run: python benchmarks/inference.py fp32|int8 DATA [MODEL ...]; deployments.py describes DATA.

Every graph runs in the same runtime, on one thread, in turns, and is timed in CPU seconds. The
peer of each row is the fastest of: the TorchScript export, that file after the runtime's
transformer optimizer, and for int8 their dynamic (text) or static (image) quantization.
Error is the RMS difference from PyTorch as a share of PyTorch's RMS.

Text comes three ways: `mixed` is batches of 16 as they arrive, padded to the longest; `sorted` is
the same texts batched by length; `single` is one at a time.
"""

from __future__ import annotations

import argparse
import logging
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
import torch
from deployments import CASES, Deployment
from onnxruntime import quantization

import onnxsmith

BATCH = 16


def batches(case: Deployment) -> dict[str, list[dict[str, torch.Tensor]]]:
    def cut(items: list[Any], size: int) -> list[dict[str, torch.Tensor]]:
        return [case.collate(items[i : i + size]) for i in range(0, len(items), size)]

    if case.kind == "image":
        return {"single": cut(case.items, 1)}
    return {
        "mixed": cut(case.items, BATCH),
        "sorted": cut(sorted(case.items, key=case.length), BATCH),
        "single": cut(case.items[: 2 * BATCH], 1),
    }


def calibration(case: Deployment) -> list[dict[str, torch.Tensor]]:
    return [case.collate(case.samples[i : i + 4]) for i in range(0, len(case.samples), 4)]


def ours(case: Deployment, precision: str, folder: Path) -> Path:
    options: dict[str, Any] = {"target": "onnxruntime", "dynamic_shapes": case.axes}
    if precision != "fp32":
        options["precision"] = precision
        options["calibration"] = calibration(case)
    example = case.collate(case.samples[:2])
    onnxsmith.export(case.model, (), folder / "ours.onnx", kwargs=example, **options)
    return folder / "ours.onnx"


def peers(case: Deployment, precision: str, folder: Path) -> list[Path]:
    files = [folder / "torchscript.onnx"]
    example = case.collate(case.samples[:2])
    axes = {"input_names": list(case.axes), "dynamic_axes": case.axes}
    args = tuple(example.values())
    torch.onnx.export(case.model, args, files[0], dynamo=False, opset_version=20, **axes)
    if case.transformer:
        from onnxruntime.transformers.optimizer import optimize_model

        files.append(folder / "fused.onnx")
        optimize_model(str(files[0]), case.transformer).save_model_to_file(str(files[1]))
    if precision == "fp32":
        return files
    made = [file.with_stem(file.stem + "-int8") for file in files]
    for source, target in zip(files, made):
        options: dict[str, Any] = {"per_channel": True, "extra_options": {"DefaultTensorType": 1}}
        if case.transformer:
            quantization.quantize_dynamic(source, target, **options)
            continue
        feeds = ({k: v.numpy() for k, v in call.items()} for call in calibration(case))
        reader = type("Reader", (), {"get_next": lambda _, feeds=feeds: next(feeds, None)})()
        quantization.quant_pre_process(source, target, skip_symbolic_shape=True)
        options["activation_type"] = quantization.QuantType.QUInt8
        quantization.quantize_static(target, target, reader, **options)
    return made


def measure(case: Deployment, precision: str) -> None:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    with tempfile.TemporaryDirectory() as folder:
        files = [ours(case, precision, Path(folder)), *peers(case, precision, Path(folder))]
        sessions = [ort.InferenceSession(file, options) for file in files]
    for way, calls in batches(case).items():
        with torch.no_grad():
            want = np.concatenate([case.model(**call).numpy() for call in calls])
        feeds = [{name: value.numpy() for name, value in call.items()} for call in calls]
        seconds, got = [0.0] * len(sessions), [[] for _ in sessions]
        for session in sessions:
            session.run(None, feeds[0])
        for feed in feeds:
            for i, session in enumerate(sessions):
                start = time.thread_time()
                got[i].append(session.run(None, feed)[0])
                seconds[i] += time.thread_time() - start
        errors = [np.linalg.norm(np.concatenate(g) - want) / np.linalg.norm(want) for g in got]
        best = min(range(1, len(sessions)), key=seconds.__getitem__)
        each = ", ".join(f"{file.stem} {s:.2f} s" for file, s in zip(files, seconds))
        print(f"  {way:7}{seconds[best] / seconds[0]:5.2f}x  error {errors[0]:.2g}", end="")
        print(f" against {errors[best]:.2g}  ({each})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("precision", choices=["fp32", "int8"])
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="*", default=list(CASES))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name in options.names:
        print(name, flush=True)
        measure(CASES[name](options.data), options.precision)


if __name__ == "__main__":
    main()
