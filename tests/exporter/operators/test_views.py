"""Views, slices, joins, padding and conversion, on axes that are dynamic and may be 0 or 1."""

import pytest
import torch
import torch.nn.functional as F
from export_kit import check_export, op_types

from onnxsmith.diagnostics import OnnxsmithError

AXES = {"dynamic_shapes": ({0: "a", 1: "b"},)}


def numbered(*sizes):
    return (torch.arange(torch.Size(sizes).numel(), dtype=torch.float32).reshape(sizes),)


def written(x, view):
    y = x.clone()
    view(y).mul_(-2)
    return y


def halves(x):
    first, second = x.chunk(2, 1)
    return second, first


def overlapping_chunks(x):
    x = x.transpose(0, 1).view(x.size(1), x.size(0), 2, 2)
    strides = list(x.stride())
    strides[2] //= 2
    return x.as_strided([x.size(0), x.size(1), 3, 2], strides)


ANY_SIZE = {
    "reshape": lambda x: (x.reshape(-1), x.reshape(x.size(1), x.size(0), 2, 2), x.view(-1, 2)),
    "flatten": lambda x: (x.flatten(1), x.flatten(0, 1), x.unflatten(2, (-1, 2))),
    "squeeze": lambda x: x[..., None, :1].squeeze((-1, -2)).unsqueeze(-3),
    "permute": lambda x: (x.permute(2, 0, -2), x.mT, x.movedim((0, -1), (1, 0))),
    "expand": lambda x: (x[..., :1].expand(2, -1, -1, x.size(0)), x[..., :1].expand_as(x)),
    "slice": lambda x: (x[1:, :-1], x[-3:7:2], x[:, x.size(0) - 2 :], x[:, : -x.size(0)]),
    "tensor_split": lambda x: (x.tensor_split(3, 1), x.tensor_split([3, 1, -1])),
    "split": lambda x: (x.split(3, -1), x.split([1, 0, 3], 2), x.chunk(3, 2), x.unbind(2)),
    "cat": lambda x: (torch.cat([x, x.long(), torch.zeros(0)], -2), torch.stack([x, -x], -1)),
    "repeat": lambda x: (x.repeat(2, 1, 0, 2), x.tile(x.size(0), 1)),
    "flip": lambda x: x.flip(0, -2),
    "roll": lambda x: (x.roll((2, -7), (0, 1)), x.roll(5), x.roll(x.size(0), 1)),
    "diagonal": lambda x: (x.diagonal(), x.diagonal(2, 1, 0), x.diagonal(-3, 0, 2)),
    "triangles": lambda x: (x.tril(), x.triu(x.size(0) - 2), (x > 3).triu(1)),
    "pad": lambda x: (F.pad(x, (1, -2, 2, 0), value=-torch.inf), F.pad(x, (0, x.size(0)))),
    "pad_circular": lambda x: (F.pad(x, (2, 3), "circular"), F.pad(x, (-1, 2), "circular")),
    "write_slice": lambda x: (written(x, lambda y: y[:, 1:-1]), written(x, lambda y: y[-3::2])),
    "write_select": lambda x: written(x, lambda y: y[..., -1]),
    "write_diagonal": lambda x: x.diagonal_scatter(-x.diagonal(1), 1),
    "convert": lambda x: (x.bool(), (x - 3.5).int(), x.half(), x.type_as(x.long()), x.double()),
    "copy": lambda x: x.long().copy_(x[..., :1] + 0.5),
    "integer_bits": lambda x: (
        (x.long() * -(7**19)).view(torch.int16),
        (x * -9).to(torch.int8).view(torch.int32),
    ),
}
LARGE_ENOUGH = {
    "select": lambda x: (x[-1], x[:, x.size(1) - 2], x.narrow(1, -2, 2)),
    "select_many": lambda x: (x[None, x.size(0) - 1, ..., x.size(1) % 4], x[x.size(1) % 2]),
    "write_selected": lambda x: written(x, lambda y: y[..., x.size(1) - 1, 1:]),
    "unfold": lambda x: (x.unfold(1, 2, 2), x.unfold(0, 2, 1)),
    "chunk": halves,
    "chunks_of_any_count": lambda x: torch.cat([part.flip(1) for part in x.chunk(3, 1)], 1),
    "split_by_size": lambda x: x.split(x.size(1) // 2, 1)[1],
    "pad_reflect": lambda x: [F.pad(x, p, "reflect") for p in ((3, 1, 1, 0), (-2, 3, 1, 1))],
    "pad_replicate": lambda x: [F.pad(x, p, "replicate") for p in ((5, 1, 1, 0), (-2, 3, 1, -1))],
    "pixels": lambda x: F.pixel_unshuffle(F.pixel_shuffle(x.permute(2, 0, 1), 2) + 1, 2),
    "as_strided": overlapping_chunks,
    "as_strided_offset": lambda x: x.as_strided((2, 3), (1, 2), x[1, 1:].storage_offset() - 8),
}


@pytest.mark.parametrize("name", ANY_SIZE)
def test_any_size(name):
    others = [numbered(*sizes, 4) for sizes in ((6, 2), (1, 1), (0, 3), (2, 0))]
    check_export(ANY_SIZE[name], numbered(3, 5, 4), *others, **AXES)


@pytest.mark.parametrize("name", LARGE_ENOUGH)
def test_large_enough(name):
    check_export(
        LARGE_ENOUGH[name], numbered(3, 6, 4), numbered(5, 2, 4), numbered(2, 7, 4), **AXES
    )


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[1:, 2:].as_strided((2, 2), (3, 1)),
        lambda x: x[1].as_strided((2, 4), (5, 1)),
        lambda x: x.t().as_strided((3, 2), (1, 2), 4),
        lambda x: written(x, lambda y: y.as_strided((3,), (6,), 1)),
        lambda x: x[1:].as_strided_scatter(-x[0, :2], (2,), (3,)),
        lambda x: x.clone().fill_diagonal_(-1),
    ],
)
def test_as_strided_sees_the_memory_around_a_view(function):
    check_export(function, numbered(4, 5))


def test_as_strided_refuses_a_layout_that_it_cannot_tell():
    with pytest.raises(OnnxsmithError, match="layout"):
        check_export(lambda x: x[:, 1:].as_strided((2,), (1,)), numbered(3, 5), **AXES)


def test_float_bits_need_opset_26():
    def bits(x):
        return x.view(torch.int32), x.view(torch.uint8), x.view(torch.int32).view(torch.float32)

    check_export(bits, (torch.tensor([-0.0, 1.5, torch.inf]),), opset_version=26)
    with pytest.raises(OnnxsmithError, match="26"):
        check_export(bits, numbered(3))


def test_splitting_heads_computes_no_size():
    def heads(x):
        return x.view(x.size(0), x.size(1), 2, -1).transpose(1, 2).contiguous()

    assert op_types(check_export(heads, numbered(3, 5, 4), **AXES)) == ["Reshape", "Transpose"]


def test_a_size_that_python_took_as_a_number_does_not_freeze_its_axis():
    check_export(lambda x: x + torch.stack(list(x)), numbered(3, 5), numbered(7, 2), **AXES)
    with pytest.raises(OnnxsmithError, match="frozen-size"):
        check_export(lambda x: x + torch.ones(len(bytes(len(x))), 1), numbered(3, 5), **AXES)
