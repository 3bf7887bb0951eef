"""Random loops and branches, run bare in a default ONNX Runtime session, against eager PyTorch.

For a long run: `pytest tests/fuzz/test_control_flow.py --fuzz-count 2000 --fuzz-seed 1000`.
"""

import io
import runpy
from collections import defaultdict

import pytest
import torch
from fuzz.control_flow import generate
from fuzz.test_programs import default_session, difference

import onnxsmith
from onnxsmith.diagnostics import OnnxsmithError

DEFAULT_COUNT = 40
LENGTHS = [4, 0, 1, 2, 3, 5, 7, 7]


def arguments(seed, number):
    generator = torch.Generator().manual_seed(seed * 100 + number)
    shapes = (LENGTHS[number], 3), (3,)
    return tuple(torch.randint(-3, 4, shape, generator=generator).float() for shape in shapes)


def judge(seed, folder):
    """The verdict and its reason. A "broken" file fails to load, and one that "fails" to run."""
    (path := folder / f"program_{seed}.py").write_text(generate(seed))
    forward, file = runpy.run_path(str(path))["forward"], io.BytesIO()
    options = {"dynamic_shapes": ({0: "n"}, None), "verify": False, "optimize": seed % 3 > 0}
    try:
        onnxsmith.export(forward, arguments(seed, 0), file, **options)
    except OnnxsmithError as error:
        return "refused", str(error)
    try:
        session = default_session(file.getvalue())
    except Exception as error:  # the runtime's errors share no other base
        return "broken", str(error)
    verdict = "right", ""
    for number, length in enumerate(LENGTHS):
        wanted = forward(*arguments(seed, number))
        given = dict(zip("xy", arguments(seed, number)))
        try:
            got = session.run(None, {x.name: given[x.name].numpy() for x in session.get_inputs()})
        except Exception as error:
            verdict = "fails", f"at n={length}: {error}"
            continue
        if reason := difference(got, wanted):
            return "wrong", f"at n={length}: {reason}"
    return verdict


@pytest.mark.filterwarnings("ignore")
def test_random_control_flow(request, tmp_path):
    count = request.config.getoption("--fuzz-count") or DEFAULT_COUNT
    first = request.config.getoption("--fuzz-seed") or 0
    found = defaultdict(list)
    for seed in range(first, first + count):
        verdict, reason = judge(seed, tmp_path)
        found[verdict].append(f"seed {seed}: {verdict}: {reason}\n{generate(seed)}")
    print({verdict: len(cases) for verdict, cases in found.items()})
    assert not found["wrong"] + found["broken"], "\n".join(found["wrong"] + found["broken"])
    assert len(found["refused"]) <= 1 + count * 0.03, "\n".join(found["refused"])
    assert len(found["fails"]) <= 1 + count * 0.02, "\n".join(found["fails"])
