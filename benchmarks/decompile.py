"""Decompile and rebuild each of ONNX's operator test models, and compare the outputs."""

import argparse
import collections
import sys
import warnings

import numpy as np
import onnx
from onnx.backend.test.case.node import collect_testcases

import onnxsmith
from onnxsmith.ops import Session


def outputs(model, case):
    inputs = [
        onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
        for x in case.data_sets[0][0]
    ]
    feeds = {value.name: x for value, x in zip(case.model.graph.input, inputs)}
    return Session(model.SerializeToString(), threads=1).run(feeds)


def same(a, b):
    if isinstance(a, list):
        return len(a) == len(b) and all(map(same, a, b))
    if not isinstance(a, np.ndarray):
        return a == b
    if (a.dtype, a.shape) != (b.dtype, b.shape):
        return False
    return np.array_equal(a, b) if a.dtype == object else a.tobytes() == b.tobytes()


def verdict(case):
    try:
        want = outputs(case.model, case)
        if not same(want, outputs(case.model, case)):
            return "random", ""
    except onnxsmith.OnnxsmithError:
        return "not runnable", ""
    try:
        exec(onnxsmith.decompile(case.model), namespace := {"__name__": "rebuilt"})
        again = namespace["main"].to_model_proto()
    except onnxsmith.OnnxsmithError as error:
        return "refused", error.diagnostics[0].message
    try:
        return "same" if same(want, outputs(again, case)) else "wrong", ""
    except onnxsmith.OnnxsmithError as error:
        return "broken", error.diagnostics[0].message


def main(cases):
    counts = collections.Counter()
    for case in cases:
        status, detail = verdict(case)
        counts[status] += 1
        if status in ("refused", "broken", "wrong"):
            print(status, case.name, detail)
    print(dict(counts))
    return counts["broken"] + counts["wrong"] > 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="only cases with this in their name")
    match = parser.parse_args().match
    warnings.simplefilter("ignore")
    sys.exit(main(case for case in collect_testcases() if match in case.name))
