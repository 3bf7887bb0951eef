"""Python branches on sizes and values: both sides are exported, and joined where they can be."""

import json
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from export_kit import check_export, module, op_types
from torch import nn, randn

import onnxsmith
from onnxsmith.diagnostics import ExportError

N = {"dynamic_shapes": ({0: "n"},)}
SIZES = [(randn(n, 4),) for n in (1, 2, 3, 5, 8, 13)]


def ifs(program):
    return op_types(program).count("If")


def test_both_sides_of_a_size_branch():
    program = check_export(lambda x: x / x.shape[0] if x.shape[0] > 4 else x * 2, *SIZES, **N)
    assert ifs(program) == 1


def test_both_sides_of_a_value_branch():
    examples = (torch.rand(4),), (-torch.rand(4),)
    assert ifs(check_export(lambda x: x.sqrt() if x.min() >= 0 else x.abs(), *examples)) == 1


def test_what_the_sides_share_stays_outside_the_if():
    def forward(x):
        y = x.sin()
        return (y.exp() if x.shape[0] > 2 else y.neg()).cos().tanh()

    program = check_export(forward, *SIZES, **N)
    assert [op_types(program).count(name) for name in ("Sin", "Cos", "Tanh")] == [1, 1, 1]


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x[:3] if x.shape[0] > 3 else x,
        lambda x: F.pad(x, (0, 0, 0, -x.shape[0] % 4)) if x.shape[0] % 4 else x,
        lambda x: x if x.shape[0] == 1 else x.expand(x.shape[0], 4) * 1,
        lambda x: x[: min(3, x.shape[0])],
        lambda x: F.pad(x, (0, 0, 1, 2) if x.shape[0] % 2 else (0, 0, 0, 1)).cumsum(0),
        lambda x: sum(x[start:] for start in range(0, len(x), len(x))),
        lambda x: F.scaled_dot_product_attention(*[x[None]] * 3, is_causal=x.shape[0] > 1),
    ],
)
def test_a_side_that_serves_both_needs_no_if(forward):
    assert ifs(check_export(forward, *SIZES, **N)) == 0


def test_a_threshold_far_from_the_example_is_found():
    program = check_export(
        lambda x: x + 1 if x.shape[0] // 32 > 700 else x, (randn(3),), (randn(22500),), **N
    )
    assert ifs(program) == 1


def test_an_empty_axis_is_a_side_too():
    check_export(lambda x: x.sum(0) + 5 if len(x) == 0 else x.mean(0), *SIZES, (randn(0, 4),), **N)


class Clamped(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        y = self.linear(x)
        return y.tanh() if y.sum() > 0 else y * 1.5


def test_branches_in_different_modules_do_not_multiply():
    model = nn.Sequential(*[Clamped() for _ in range(30)]).eval()
    program = check_export(model, *SIZES, **N)
    assert ifs(program) == 30
    assert len(op_types(program)) < 30 * 15


def test_sides_that_leave_different_python_state_are_followed_further():
    def note(self, x, seen):
        if x.sum() > 0:
            seen.append(x * 3)
        return x + 1

    def forward(self, x):
        seen = []
        return self.inner(x, seen) + sum(seen)

    check_export(module(forward, inner=module(note)), (torch.ones(2),), (-torch.ones(2),))


def test_a_write_after_sides_that_alias_differently():
    def forward(self, x):
        y = x * 1
        self.inner(y).add_(10)
        return y

    inner = module(lambda self, x: x if x.shape[0] > 2 else x.clone())
    check_export(module(forward, inner=inner), *SIZES, **N)


def test_writes_inside_the_sides_are_joined():
    def bump(self, y):
        if y.sum() > 0:
            y[0] += 5

    def forward(self, x):
        self.inner(y := x.clone())
        return y

    check_export(module(forward, inner=module(bump)), (torch.ones(3),), (-torch.ones(3),))


def test_squeezing_a_dynamic_axis():
    check_export(lambda x: x.squeeze(0).sum(-1).sum(), SIZES[2], *SIZES, **N)


def test_a_raise_becomes_an_input_check():
    def forward(x):
        if x.shape[0] > 8:
            raise ValueError("too long")
        return x * 2

    program = check_export(forward, *SIZES[:5], **N)
    assert ifs(program) == 0
    checks = json.loads(program.model.metadata_props["onnxsmith.input_checks"])
    assert checks == [{"condition": "n < 9", "reason": "ValueError: too long"}]
    with pytest.raises(ExportError, match="too long"):
        program(randn(9, 4))


def test_a_raise_on_the_example_fails_the_export():
    def forward(x):
        assert x.shape[0] > 8
        return x

    with pytest.raises(ExportError, match="AssertionError"):
        onnxsmith.export(forward, (randn(3),), **N)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x * int(x.shape[0] * 0.7),
        lambda x: x / math.sqrt(x.shape[0]),
        lambda x: x / np.sqrt(x.shape[0]),
        lambda x: x * float(len(x)) + math.log2(x.shape[0] + 1),
        lambda x: x[: math.ceil(x.shape[0] / 3)],
        lambda x: x[: round(x.shape[0] / 2)],
        lambda x: x + torch.tensor([x.shape[0], 1, 2, 3]),
        lambda x: x * 2 if isinstance(x.shape[0], int) else x,
        lambda x: x * x.sum().item(),
        lambda x: torch.zeros(int((x > 0).sum())),
        lambda x: x[x > 0][: max(1, len(x) - 1)],
        lambda x: x[(x[:, 0] > 0).sum() // 2 :],
        lambda x: x * sum(x[0].tolist()),
    ],
)
def test_numbers_stay_symbolic(forward):
    check_export(forward, SIZES[3], *SIZES, **N)
    assert not {"int", "float", "len", "min", "isinstance"} & globals().keys()
    assert math.__name__ == "math" and type(math) is type(json)


def test_sides_that_return_different_structures_are_refused():
    with pytest.raises(ExportError, match="two sides"):
        onnxsmith.export(lambda x: (x, x) if x.sum() > 0 else x, (randn(3),))


TESTS = [
    lambda x: x.shape[0] > 3,
    lambda x: x.shape[0] % 2 == 0,
    lambda x: x.shape[0] == 1,
    lambda x: x.sum() > 0,
    lambda x: x[0, 0].item() < 0.3,
]
STEPS = [
    lambda x: x,
    lambda x: x * -1.5,
    lambda x: x.clone().add_(1),
    lambda x: x[:4],
    lambda x: torch.cat([x, x[:1] + 1]),
    lambda x: F.pad(x, (0, 0, 0, x.shape[0] % 2)),
    lambda x: x.flip(0),
]


def random_module(rng, depth):
    if depth == 0:
        step = rng.choice(STEPS)
        return module(lambda self, x: step(x))
    test = rng.choice(TESTS)
    parts = {name: random_module(rng, rng.randrange(depth)) for name in ("then", "other", "after")}
    return module(lambda self, x: self.after(self.then(x) if test(x) else self.other(x)), **parts)


@pytest.mark.parametrize("seed", range(25))
def test_random_nested_branches(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = nn.Sequential(random_module(rng, 3), random_module(rng, 2))
    check_export(model, *[(randn(n, 2),) for n in (3, 1, 2, 4, 5, 6, 1, 2, 7, 8)], **N)


def test_arithmetic_on_tensors_made_from_sizes_stays_symbolic():
    def forward(self, x):
        frames = torch.ceil((x.shape[0] - self.kernel) / self.stride).long()
        extra = frames * self.stride + self.kernel - x.shape[0]
        return F.pad(x, (0, 0, 0, extra)) if extra >= 0 else x.sum()

    model = module(forward, kernel=torch.tensor(1), stride=torch.tensor(4))
    assert ifs(check_export(model, *SIZES, **N)) == 0


def test_a_side_is_not_dropped_because_a_guessed_size_does_not_fit():
    def forward(x, amount):
        kept = x[x > 0][None]
        return F.pad(kept, (amount.item(), 0), "reflect") if kept.shape[1] > 1 else -kept

    check_export(forward, *[(torch.arange(n - 8.0, n), torch.tensor(2)) for n in (7, 2)])


@pytest.mark.parametrize(("order", "count"), [((0, 1), 0), ((1, 0), 1)])
def test_resampling_a_table_to_its_own_size_changes_nothing(order, count):
    def forward(self, x):
        if x.shape[0] == 5:
            return x + self.table
        rows = F.interpolate(self.table[1:].t()[None], size=x.shape[0] - 1, mode="linear")
        parts = self.table[:1], rows[0].permute(1, 0)
        return x + torch.cat([parts[index] for index in order])

    assert ifs(check_export(module(forward, table=randn(5, 4)), *SIZES[2:], **N)) == count


def test_a_flag_from_two_sizes_keeps_the_sizes_known():
    def windows(x):
        rows, columns = x.shape
        below, right = -rows % 3, -columns % 3
        y = F.pad(x, (0, right, 0, below)).flip(0, 1).cumsum(0)
        was_padded = below > 0 or right > 0
        if was_padded:
            y = y[:rows, :columns].contiguous() + 1
        return y.view(rows * columns)

    calls = [(randn(*shape),) for shape in ((20, 25), (3, 6), (3, 4), (4, 3), (1, 1))]
    program = check_export(windows, *calls, dynamic_shapes=({0: "h", 1: "w"},))
    assert str(program.model.graph.outputs[0].type) == "f32[h*w]"
