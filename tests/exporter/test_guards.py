"""What the export assumes of its inputs, the bare file enforces."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from export_kit import check_export, module, op_types
from torch import nn, randn, tensor
from torch.export import Dim

import onnxsmith
from onnxsmith import ops
from onnxsmith.diagnostics import ExportError, OnnxsmithError
from onnxsmith.ir import DataType

N = {"dynamic_shapes": ({0: "n"},)}
TIED = {"dynamic_shapes": ({0: "n"}, {0: "n"})}


def guards(program):
    nodes = program.model.graph.all_nodes()
    names = [node.name or "" for node in nodes if node.op_type == "Reshape"]
    return [name.removeprefix("input check: ") for name in names if name.startswith("input check")]


def assert_fails(program, *inputs, match):
    """In a default session, and still after the file has been optimized again."""
    for model in (program.model_proto, onnxsmith.optimize(program.model_proto)):
        with pytest.raises(OnnxsmithError, match=match):
            ops.Session(model, optimize=True).run(program.feeds(inputs))


def pool(x):
    assert x.shape[0] % 4 == 0
    return F.avg_pool1d(x[None], 4)


@pytest.mark.parametrize("opset", [13, 20])
def test_an_assert_on_a_size(opset):
    program = check_export(pool, (randn(8),), (randn(12),), opset_version=opset, **N)
    assert guards(program) == ["n % 4 == 0"]
    assert_fails(program, randn(10), match="n % 4 == 0")


def test_guards_can_be_left_out():
    def forward(x):
        assert x.isfinite().all()
        return pool(x)

    program = check_export(forward, (randn(8),), input_checks=False, **N)
    assert not guards(program)
    assert len(json.loads(program.model.metadata_props["onnxsmith.input_checks"])) == 2


def test_no_guard_where_the_graph_fails_anyway():
    def forward(x):
        assert x.shape[0] % 4 == 0
        return x.view(x.shape[0] // 4, 4).sum(1)

    program = check_export(forward, (randn(8),), **N)
    assert not guards(program)
    assert_fails(program, randn(10), match="Reshape")


def test_checks_that_follow_from_others_are_dropped():
    def forward(x):
        n = x.shape[0]
        assert 2 * n != 1 and n % 2 == 0
        if n > 100:
            assert n % 8 == 0
        else:
            assert n % 8 == 0
        assert (n + 31) // 32 // 2 > 0
        return x + 1

    assert sorted(guards(check_export(forward, (randn(40),), **N))) == ["n % 8 == 0", "n >= 33"]


def test_a_check_does_not_divide_by_zero():
    def forward(x, y):
        assert len(y) == 0 or len(x) % len(y) == 0
        return x + 1

    axes = {0: "a"}, {0: "b"}
    program = check_export(forward, (randn(6), randn(3)), (randn(5), randn(0)), dynamic_shapes=axes)
    assert_fails(program, randn(5), randn(3), match="a % b == 0")


def test_a_bound_is_guarded_only_if_the_trace_used_it():
    axes = {"dynamic_shapes": ({0: Dim("n", min=2, max=32)},)}
    assert not guards(check_export(lambda x: x[:40] * 2, (randn(4),), (randn(99),), **axes))
    program = check_export(lambda x: x.sin() if len(x) > 64 else x.cos(), (randn(4),), **axes)
    assert guards(program) == ["n < 33"]
    assert_fails(program, randn(100), match="n < 33")


def test_a_check_on_data():
    def normalize(p):
        if (p < 0).any():
            raise ValueError("negative probabilities")
        return p / p.sum()

    program = check_export(normalize, (torch.rand(4),))
    assert_fails(program, tensor([-1.0, 2, 3, 1]), match="negative probabilities")


@pytest.mark.parametrize("how", ["assert", "check", "async"])
def test_a_check_on_data_holds_only_on_its_own_side(how):
    def checked(self, x):
        holds = x.min() > 0
        if how == "assert":
            assert holds
        else:
            torch._check(holds.item()) if how == "check" else torch._assert_async(holds)
        return x.log()

    def forward(self, x):
        if len(x) > 5:
            return self.checked(x) + 1
        return self.checked(x) if len(x) > 2 else x

    model = module(forward, checked=module(checked))
    program = check_export(model, (torch.rand(4),), (-torch.rand(2),), (torch.rand(0),), **N)
    for size in (4, 9):
        assert_fails(program, -torch.rand(size), match="input check")


def test_a_check_on_data_in_a_loop():
    def body(x):
        torch._assert_async(x.sum() < 10)
        return (x + 3,)

    forward = lambda x, end: torch.while_loop(lambda x: x.sum() < end, body, (x,))
    program = check_export(forward, (tensor([1.0]), tensor(8.0)), (tensor([50.0]), tensor(8.0)))
    assert_fails(program, tensor([1.0]), tensor(20.0), match="input check")


@pytest.mark.parametrize(
    "forward",
    [
        lambda x, y: x.sum() / y.shape[0],
        lambda x, y: x if x.shape == y.shape else -x,
        lambda x, y: x * (len(x) - len(y) + 1),
        lambda x, y: x[:3] if len(y) > 3 else x,
        lambda x, y: y.expand_as(x),
    ],
)
@pytest.mark.parametrize("opset", [13, 20])
def test_a_shared_name_that_the_graph_relies_on(forward, opset):
    program = check_export(forward, (randn(4), randn(4)), opset_version=opset, **TIED)
    assert_fails(program, randn(4), randn(1), match=r"y.shape\[0\] == n")


def test_a_shared_name_that_it_does_not_rely_on():
    program = check_export(torch.add, (randn(4), randn(4)), (randn(4), randn(1)), **TIED)
    assert op_types(program) == ["Add"]


@pytest.mark.parametrize("on_data", [False, True])
def test_a_python_int_that_outgrows_64_bits(on_data):
    def forward(x):
        k = 1
        for row in x:
            k = k + 1 if on_data and row > 5 else k * 3
        return x * (k % 7)

    program = check_export(forward, (randn(4),), (randn(25),), **N)
    assert_fails(program, randn(60), match="outgrow")


@pytest.mark.parametrize(
    "number",
    [lambda n: 10**n, lambda n: 1 << 2 * n, lambda n: n**13, lambda n: n**n, lambda n: n << 58],
)
def test_a_power_of_a_size_that_outgrows_64_bits(number):
    program = check_export(lambda x: x * (number(len(x)) % 7), (randn(4),), (randn(13),), **N)
    assert_fails(program, randn(40), match="input check")


def test_an_int_that_outgrows_64_bits_on_the_example():
    with pytest.raises(ExportError, match="outgrow"):
        onnxsmith.export(lambda x: x * (len(x) * 3**39 % 7), (randn(4),), **N)


def test_the_next_power_of_two_needs_no_guard():
    def forward(x):
        return F.pad(x, (0, 2 ** math.ceil(math.log2(len(x))) - len(x)))

    program = check_export(forward, (randn(5),), (randn(70),), **N)
    assert "outgrow" not in str(program.model.metadata_props)


def test_a_python_int_that_a_remainder_keeps_small():
    def forward(x):
        k = 1
        for _ in x:
            k = (k * 1103515245 + 12345) % 2**31
        return x * sum(divmod(k, 2**20)) * (len(x) & 3)

    check_export(forward, (randn(5),), (randn(99),), **N)


def test_a_derived_axis():
    forward = lambda x: x * 2 if len(x) % 2 else x + 1
    program = check_export(forward, (randn(4),), dynamic_shapes=({0: "2*n"},))
    assert_fails(program, randn(5), match=r"== 2\*n")


@pytest.mark.parametrize("labels", [("?", "?"), ("0", "1"), ("side", "side")])
def test_labels_in_dynamic_axes_tie_nothing(labels):
    forward = lambda x: x.sum() / (x.shape[0] * x.shape[1])
    axes = {"x": dict(enumerate(labels))}
    check_export(forward, (randn(4, 4),), (randn(3, 8),), dynamic_axes=axes)


def test_our_own_error_is_no_check_of_the_models():
    def forward(x):
        if len(x) > 8:
            try:
                return x * len(json.dumps(x.shape[0]))
            except TypeError as error:
                raise ValueError("a library says no") from error
        return x

    with pytest.raises(ExportError, match="a library says no"):
        onnxsmith.export(forward, (randn(3),), verify=False, **N)


def test_a_raise_that_pytorch_does_not_make_is_no_check():
    def forward(x):
        if len(x) > 8 and torch.onnx.is_in_onnx_export():
            raise ValueError("only while tracing")
        return x

    with pytest.raises(ExportError, match="PyTorch runs it at n=9"):
        onnxsmith.export(forward, (randn(3),), verify=False, **N)


def test_a_side_that_needs_other_sizes_on_two_axes():
    forward = lambda x, state: x * 2 if state.shape[0] == 0 else x + state
    axes = None, {0: "s", 1: "d"}
    example, other = (randn(3, 4), randn(0, 0)), (randn(3, 4), randn(3, 4))
    assert not guards(check_export(forward, example, other, dynamic_shapes=axes))


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x * int(math.log10(len(x))),
        lambda x: x * int(math.log(len(x), 10)),
        lambda x: x * int(len(x) ** 0.5),
        lambda x: x * round(len(x) / 2),
        lambda x: x / math.sqrt(len(x)) * len(x) ** -0.5,
        lambda x: F.pad(x, (0, 2 ** math.ceil(math.log2(len(x))) - len(x))),
        lambda x: x.sin() if len(x) * (1 / 49) >= 1 else x.cos(),
        lambda x: x.sin() if x[0].item() > 0.5 else x.cos(),
    ],
)
def test_floats_on_sizes_need_no_float64(forward):
    sizes = [5, 1, 8, 9, 10, 24, 25, 48, 49, 50, 999, 1000, 4097, 10**6]
    program = check_export(forward, *[(randn(n),) for n in sizes], **N)
    values = (value for node in program.model.graph.all_nodes() for value in node.outputs)
    assert DataType.DOUBLE not in {value.dtype for value in values}


def test_a_float_that_cancels_keeps_float64():
    forward = lambda x: x / ((len(x) + 1e8) / 1e8 - 1)
    check_export(forward, (randn(3),), (randn(7),), rtol=1e-6, **N)


@pytest.mark.parametrize(
    "take",
    [
        lambda h: h[..., :6].contiguous(),
        lambda h: h[..., :6].reshape(-1),
        lambda h: h.transpose(0, 1).contiguous(),
        lambda h: h.transpose(0, 2).flatten(1),
        lambda h: h[:, ::2].reshape(h.shape[0], -1).t().contiguous(),
        lambda h: h[..., :3].reshape(*h.shape[:2], -1, 1),
    ],
)
@pytest.mark.parametrize("written", ["result", "source"])
def test_whether_a_reshape_aliases_depends_on_sizes(take, written):
    def forward(x):
        part = take(h := x * 2)
        (part if written == "result" else h).add_(10)
        return h, part * 1

    sizes = [(2, 2, 4), (2, 2, 9), (1, 2, 9), (1, 2, 1), (3, 2, 1), (1, 2, 6)]
    check_export(forward, *[(randn(size),) for size in sizes], dynamic_shapes=({0: "b", 2: "t"},))


def test_a_write_that_nothing_can_see_needs_no_branch():
    forward = lambda x: (x * 2).t().contiguous().relu_()
    program = check_export(forward, (randn(3, 4),), (randn(1, 4),), **N)
    assert "If" not in op_types(program)


@pytest.mark.parametrize("write_first", [True, False])
def test_views_of_one_buffer_stay_views(write_first):
    def forward(self, x):
        before = x if write_first else self.cache.sum(0) * 0
        self.keys.copy_(x)
        self.cache[1] = 2 * x
        return self.cache.sum(0) + self.values + before

    model = module(forward, layer=nn.Identity())
    model.register_buffer("cache", torch.zeros(2, 4), persistent=False)
    model.keys, model.values = model.cache.unbind(0)
    check_export(model, (randn(4),), (randn(4),))
