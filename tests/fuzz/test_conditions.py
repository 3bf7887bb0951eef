"""Random branches and checks on two sizes. The bare file must do as Python does, at any size."""

import math
import random

import numpy as np
import torch

import onnxsmith
from onnxsmith import ops
from onnxsmith.diagnostics import OnnxsmithError

SIZES = [1, 2, 5, 17, 32, 100, 224, 640, 1000, 2048, 3001]
STEPS = [2, 3, 7, 8, 16, 50, 128]


def random_number(rng):
    a, b = rng.sample("hw", 2)
    size, step, factor = rng.choice(SIZES), rng.choice(STEPS), rng.choice([0.02, 0.3, 0.7, 1.5])
    return rng.choice(
        [
            *[a] * 6,
            f"{a} % {step}",
            f"{a} // {step}",
            f"-{a} % {step}",
            f"({a} + {size}) // {step} % 3",
            f"{a} * {b}",
            f"{a} + 2 * {b}",
            f"abs({a} - {b})",
            f"max({a}, {b})",
            f"min({a}, {size})",
            f"{a} // ({b} + 1)",
            f"{a} % ({b} + 1)",
            f"int({a} * {factor})",
            f"round({a} / {step})",
            f"math.ceil({a} / {step})",
            f"int(math.sqrt({a}))",
            f"int(math.log10({a} + 1))",
            f"math.ceil(math.log2({a} + 1))",
        ]
    )


def random_condition(rng, depth):
    if depth:
        left, right = random_condition(rng, depth - 1), random_condition(rng, rng.randrange(depth))
        return f"({left} {rng.choice(['and', 'and', 'or'])} {right})"
    floats = [f"h * {rng.choice([0.02, 1 / 44.1])}", "w / (h + 1)", "math.sqrt(h * w)"]
    left = rng.choice(floats) if rng.random() < 0.15 else random_number(rng)
    right = rng.choice([random_number(rng), rng.choice(SIZES), rng.choice(STEPS), rng.randrange(4)])
    return f"{left} {rng.choice(['<', '<=', '==', '==', '!=', '>'])} {right}"


def random_source(rng):
    sides = [
        f"x * ({rng.choice([random_number(rng), 1, 2])})",
        rng.choice([f"x * ({random_number(rng)})", "x", "x.cos()"]),
    ]
    rng.shuffle(sides)
    check = f"assert not {random_condition(rng, 1)}" if rng.random() < 0.3 else "pass"
    return f"""
def compute(x, h, w):
    {check}
    return {sides[0]} if {random_condition(rng, rng.randrange(3))} else {sides[1]}

def forward(x, a, b):
    return compute(x, a.shape[0], b.shape[0])
"""


def interesting_sizes(rng, compute, low):
    """Some sizes for each way through the code, with the factor that they give, or None."""
    ways = {}

    class One:
        __mul__ = lambda self, factor: ("times", factor)
        cos = lambda self: ("cos", math.cos(1))

    for _ in range(1500):
        h = rng.choice([rng.randrange(40), rng.randrange(4000), rng.choice(SIZES), 7 * 128])
        w = rng.choice([h, 2 * h, rng.randrange(40), rng.randrange(4000), rng.choice(SIZES)])
        try:
            result = compute(One(), low + h, low + w)
        except AssertionError:
            result = "rejected", None
        kind, value = result if isinstance(result, tuple) else ("same", 1)
        ways.setdefault((kind, value in (1, 2)), []).append((low + h, low + w, value))
    return [case for cases in ways.values() for case in cases[:12]]


def check(seed):
    rng = random.Random(seed)
    source, low = random_source(rng), rng.choice([0, 0, 1, 600])
    exec(source, names := {"math": math, "__name__": "random_conditions"})
    cases = interesting_sizes(rng, names["compute"], low)
    if not (valid := [case for case in cases if case[2] is not None]):
        return
    h, w, _ = rng.choice(valid)
    example = torch.ones(1), torch.zeros(h), torch.zeros(w)
    axes = None, *({0: torch.export.Dim(name, min=low)} for name in "hw")
    program = onnxsmith.export(names["forward"], example, dynamic_shapes=axes, verify=False)
    session = ops.Session(program.model, optimize=True)
    for h, w, wanted in cases:
        try:
            got = session.run(program.feeds([example[0], torch.zeros(h), torch.zeros(w)]))[0]
        except OnnxsmithError as error:
            assert wanted is None, (seed, source, h, w, error)
        else:
            assert wanted is not None and np.allclose(got, wanted), (seed, source, h, w)


def test_random_conditions(pytestconfig):
    first = pytestconfig.getoption("--fuzz-seed") or 0
    for seed in range(first, first + (pytestconfig.getoption("--fuzz-count") or 100)):
        try:
            check(seed)
        except OnnxsmithError as error:
            raise AssertionError(f"seed {seed} is refused") from error
