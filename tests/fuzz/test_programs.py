"""Random programs, run bare in a default ONNX Runtime session, against eager PyTorch.

For a long run: `pytest tests/fuzz/test_programs.py --fuzz-count 5000 --fuzz-seed 1000`.
"""

import io
import random
from collections import defaultdict

import numpy as np
import onnxruntime
import pytest
from fuzz.programs import generate

import onnxsmith
from onnxsmith.diagnostics import OnnxsmithError

DEFAULT_COUNT = 200
OTHER_SIZES = [(1, 1), (0, 2), (3, 0), (2, 2), (1, 4), (7, 3), (6, 1)]


def default_session(data):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(data, options, enable_fallback=False)


def export_options(seed):
    rng = random.Random(seed)
    return {"optimize": rng.random() < 0.8, "opset_version": rng.choice([None, None, 17, 23])}


def difference(arrays, tensors):
    for position, tensor in enumerate(tensors):
        got, wanted = arrays[position], tensor.numpy()
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            return f"output {position} is {got.dtype}{got.shape}, not {wanted.dtype}{wanted.shape}"
        tolerance = 1e-4 if tensor.is_floating_point() else 0
        if not np.allclose(got, wanted, tolerance, tolerance, equal_nan=True):
            return f"output {position} is {got.ravel()[:8]}, not {wanted.ravel()[:8]}"
    return None


def judge(program, options):
    """The verdict and its reason. A "broken" file fails to load, and one that "fails" to run."""
    function, shapes = program.function(), program.dynamic_shapes()
    example, file = program.arguments(program.example_sizes), io.BytesIO()
    try:
        onnxsmith.export(function, example, file, dynamic_shapes=shapes, verify=False, **options)
    except OnnxsmithError as error:
        return "refused", str(error)
    others = [dict(zip("nm", sizes)) for sizes in OTHER_SIZES] if any(shapes) else []
    try:
        session = default_session(file.getvalue())
    except Exception as error:  # the runtime's errors share no other base
        return "broken", str(error)
    verdict = "right", ""
    for sizes in [program.example_sizes, *others]:
        try:
            wanted = function(*program.arguments(sizes))
        except (RuntimeError, IndexError, ValueError, ZeroDivisionError):
            continue
        given = dict(zip("xy", program.arguments(sizes)))
        try:
            got = session.run(None, {x.name: given[x.name].numpy() for x in session.get_inputs()})
        except Exception as error:
            verdict = "fails", f"at {sizes}: {error}"
            continue
        if reason := difference(got, wanted):
            return "wrong", f"at {sizes}: {reason}"
    return verdict


@pytest.mark.filterwarnings("ignore")
def test_random_programs(request):
    count = request.config.getoption("--fuzz-count") or DEFAULT_COUNT
    first = request.config.getoption("--fuzz-seed") or 0
    found = defaultdict(list)
    for seed in range(first, first + count):
        program, options = generate(seed), export_options(seed)
        verdict, reason = judge(program, options)
        found[verdict].append(f"seed {seed}, {options}: {verdict}: {reason}\n{program}")
    print({verdict: len(cases) for verdict, cases in found.items()})
    assert not found["wrong"] + found["broken"], "\n".join(found["wrong"] + found["broken"])
    assert len(found["refused"]) <= 1 + count * 0.05, "\n".join(found["refused"])
    assert len(found["fails"]) <= 1 + count * 0.1, "\n".join(found["fails"])
