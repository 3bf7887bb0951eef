"""Python that a tracer is tempted to get wrong. Nothing here leans on verification."""

import functools

import numpy as np
import pytest
import torch
from export_kit import check_export, module, op_types
from torch import nn, randn

import onnxsmith
from onnxsmith.diagnostics import ExportError

BOTH = {"dynamic_shapes": ({0: "h", 1: "w"},)}
N = {"dynamic_shapes": ({0: "n"},)}


def grids(*shapes):
    return [(randn(shape),) for shape in shapes]


def rows(*counts):
    return [(randn(count, 2),) for count in counts]


@pytest.mark.parametrize(
    ("test", "shape"),
    [
        (lambda h, w: h * w == 50176, (224, 224)),
        (lambda h, w: h + w == 5000, (4990, 10)),
        (lambda h, w: h * h == 1_000_000, (1000, 1)),
        (lambda h, w: h % 1000 == 777 and h > 2000, (2777, 1)),
        (lambda h, w: (h == 777) & (w == 333), (777, 333)),
        (lambda h, w: (h - 7) // 3 // 5 == 900, (13510, 1)),
        (lambda h, w: 0.7001 < h / w < 0.7002, (701, 1001)),
    ],
)
def test_a_rare_side_is_found(test, shape):
    check_export(lambda x: x + 1 if test(*x.shape) else x * 2, *grids((5, 3), shape), **BOTH)


@pytest.mark.parametrize(
    ("special", "shape"),
    [
        (lambda x: x + 1 if x.shape[1] == 777 else x, (2, 777)),
        (lambda x: x[:, 1:] if x.shape[1] == 777 else x, (2, 777)),
        (lambda x: x[:, :3_000_000], (2, 3_000_001)),
    ],
)
@pytest.mark.parametrize("example", [(1, 3), (2, 3)])
def test_sides_that_differ_at_rare_sizes_are_both_kept(special, shape, example):
    inputs = grids(example, shape, (1, shape[1]))
    check_export(lambda x: (special(x) if x.shape[0] > 1 else x) * 2, *inputs, **BOTH)


def test_a_number_that_rarely_changes_is_not_taken_for_fixed():
    with pytest.raises(ExportError, match="frozen-size"):
        onnxsmith.export(
            lambda x: x * len("a" * (x.shape[0] // 3_000_000)), *rows(3), **N, verify=False
        )


def test_a_side_that_few_sizes_fit_is_kept():
    check_export(lambda x: x.view(-1, 11).sum(1) if len(x) > 4 else x.sum(1), *rows(3, 11, 22), **N)
    inputs = [(randn(3), randn(2)), (randn(6), randn(6))]
    shapes = ({0: "n"}, {0: "m"})
    check_export(lambda x, y: x @ y if len(x) > 4 else y.sum(), *inputs, dynamic_shapes=shapes)


def test_a_caught_error_that_depends_on_a_size_is_refused():
    def forward(x):
        try:
            return x.view(-1, 4).sum(1)
        except RuntimeError:
            return x.sum(1)

    with pytest.raises(ExportError, match=r"x\.view"):
        onnxsmith.export(forward, *rows(3), **N, verify=False)
    check_export(forward, *rows(3))


class Slotted:
    __slots__ = ("scale",)


class Shared:
    scale = 1


SETTINGS, SCALE = {}, 1


def in_global_dict():
    return lambda value: SETTINGS.update(scale=value), lambda: SETTINGS["scale"]


def in_global_name():
    def put(value):
        global SCALE
        SCALE = value

    return put, lambda: SCALE


def in_cell():
    scale = 1

    def put(value):
        nonlocal scale
        scale = value

    return put, lambda: scale


def in_slot():
    held = Slotted()
    return lambda value: setattr(held, "scale", value), lambda: held.scale


def in_class():
    return lambda value: setattr(Shared, "scale", value), lambda: Shared.scale


def in_partial():
    held = {}
    return functools.partial(held.__setitem__, "scale"), functools.partial(held.get, "scale")


def in_array():
    held = np.ones(1)
    return lambda value: held.fill(value), lambda: held.item()


def in_default():
    def access(value=None, held=[1]):  # noqa: B006
        held[0] = value or held[0]
        return held[0]

    return access, access


@pytest.mark.parametrize(
    "place",
    [in_global_dict, in_global_name, in_cell, in_slot, in_class, in_partial, in_array, in_default],
)
def test_state_that_one_side_leaves_reaches_the_parent(place):
    put, get = place()

    def inner(self, x):
        if len(x) > 4:
            put(3)
        return x + 1

    def outer(self, x):
        put(1)
        return self.inner(x) * get()

    check_export(module(outer, inner=module(inner)), *rows(2, 6), **N)


def test_an_iterator_is_not_advanced_once_for_each_side():
    inner = module(lambda self, x, scales: (x.sin() if len(x) > 4 else x) * next(scales))

    def outer(self, x):
        scales = iter([2, 3, 5, 7, 11, 13, 17])
        return self.inner(x, scales) + next(scales)

    check_export(module(outer, inner=inner), *rows(2, 6), **N)


def test_a_size_is_an_int_in_the_modules_that_forward_calls():
    helpers = {}
    exec("def pair(n): return (n, n) if isinstance(n, int) else (1, 1)", helpers)
    pair = helpers["pair"]
    check_export(lambda x: x.new_ones(pair(x.shape[0])), *rows(2, 5), **N)


def test_the_type_of_a_size_is_int():
    check_export(lambda x: x + 1 if type(x.shape[0]) is int else x, *rows(2, 5), **N)


def test_shimmed_number_types_still_name_dtypes():
    def forward(x):
        steps = torch.from_numpy(np.array([1.5, 2.5]).astype(int))
        return x[: int(x.shape[0] / 2)] * steps

    check_export(forward, *rows(2, 5), **N)


def test_float32_arithmetic_on_a_size_rounds_as_float32():
    check_export(lambda x: x[: int(torch.tensor(x.shape[0]) * 0.7)], *rows(5, 90, 170), **N)


def test_a_buffer_that_is_bound_again_is_an_extra_output():
    def forward(self, x):
        self.total = self.total + x.sum(0)
        return x * self.total

    program = onnxsmith.export(module(forward, total=torch.zeros(2)), *rows(3))
    assert [value.name for value in program.model.graph.outputs][1:] == ["total_updated"]


def test_moving_a_module_to_where_it_is():
    model = module(lambda self, x: self.layer.to(x.dtype).to(x.device)(x), layer=nn.Linear(2, 2))
    check_export(model, *rows(2, 5), **N)
    assert type(model.layer.weight) is nn.Parameter


def test_sides_that_leave_an_int_and_a_float():
    inner = module(lambda self, x: 1 if len(x) > 4 else 1.0)
    model = module(lambda self, x: (x * 9).long().mul(self.inner(x)).add(2**25).long(), inner=inner)
    check_export(model, *rows(2, 6), **N, rtol=0, atol=0)


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, y: torch.special.xlog1py(x, y),
        lambda x, y: torch.broadcast_tensors(x, y)[0] + 1,
        lambda x, y: x.new_ones(torch.broadcast_shapes(x.shape, y.shape)),
        lambda x, y: torch.heaviside(x, y),
        lambda x, y: torch.cosine_similarity(x, y),
        lambda x, y: torch.dist(x, y),
        lambda x, y: torch.linalg.vecdot(x, y),
        lambda x, y: torch.einsum("ab,ab->a", x, y),
        lambda x, y: torch.addr(x[:1, :1], x[:, 0], y[:, 0]),
        lambda x, y: torch.distributions.Normal(x, y, validate_args=False).log_prob(x),
    ],
)
def test_either_axis_may_be_broadcast(forward):
    inputs = [(torch.rand(n, 2), torch.rand(m, 2)) for n, m in [(3, 3), (1, 4), (4, 1), (1, 1)]]
    program = check_export(forward, *inputs, dynamic_shapes=({0: "n"}, {0: "m"}))
    assert "If" not in op_types(program)


def test_padding_only_when_needed_takes_no_if():
    def pad(self, x):
        if x.shape[0] % 4:
            x = nn.functional.pad(x, (0, 0, 0, 4 - x.shape[0] % 4))
        x = x.view(-1, 4, 2).sum(1)
        return x, x.shape[0]

    def outer(self, x):
        x, count = self.pad(x)
        return x.view(count, 1, 2) / count

    program = check_export(module(outer, pad=module(pad)), *rows(4, 1, 7, 8), **N)
    assert "If" not in op_types(program)


def test_a_number_that_a_side_picks_can_still_be_a_key():
    inner = module(lambda self, x: (x.sin(), 1) if len(x) > 4 else (x.cos(), 2))

    def outer(self, x):
        x, kind = self.inner(x)
        return x * {1: 3.0, 2: 5.0}[kind]

    check_export(module(outer, inner=inner), *rows(2, 6), **N)


def test_a_loop_over_an_axis_with_few_sizes():
    def forward(x):
        return sum(x[start : start + 4].sum(0) * start for start in range(0, len(x), 4))

    shapes = ({0: torch.export.Dim("n", min=1, max=12)},)
    check_export(forward, *rows(5, 1, 4, 9, 12), dynamic_shapes=shapes)


def test_a_guard_against_empty_input_is_kept_where_indexing_needs_it():
    def forward(x):
        return x.clone() if len(x) == 0 else x.index_add(0, torch.tensor([0]), torch.ones(1, 2))

    check_export(forward, *rows(3, 0), **N)


def test_two_spellings_of_one_size():
    def forward(x):
        even = nn.functional.pad(x, (0, 0, 0, len(x) % 2))
        return (even[::2] + x[::2]).view((len(x) + 1) // 2, 2)

    program = check_export(forward, *rows(3, 1, 4), **N)
    assert str(program.model.graph.outputs[0].shape[0]) == "(n + 1)//2"


def test_a_write_through_a_cast_that_changes_nothing():
    def forward(x):
        y = x.sin().type_as(x)
        y[0] = 0
        return y

    check_export(forward, *rows(3, 1), **N)


def test_the_side_of_an_inner_branch_runs_only_when_it_is_taken():
    def forward(x):
        x = x.sin() if len(x) > 4 else x.cos()
        return x.view(-1, 4).sum() if len(x) % 2 == 0 else x.sum(0).prod()

    check_export(forward, *rows(2, 3, 6, 7), **N)


def test_sizes_from_equal_data_do_not_keep_sides_apart():
    def forward(x):
        x = x[:4] if len(x) > 4 else x
        return x[x > 0] * (x < 0).sum().item()

    assert "If" not in op_types(check_export(forward, *rows(6, 2, 4), **N))
    check_export(lambda x: x[x > 0] if len(x) > 4 else x[x < 0], *rows(6, 2), **N)
