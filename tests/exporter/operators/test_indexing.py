"""Reading and writing through indices and masks."""

import random

import pytest
import torch
import torch.nn.functional as F
from export_kit import check_export, op_types

from onnxsmith import ExportError


def assigned(x, index, value):
    y = x.clone()
    y[index] = value
    return y


def inputs(rows, count, dtype=torch.float32):
    """Numbers with a NaN among them, row numbers that repeat, and a row for each of those."""
    generator = torch.Generator().manual_seed(rows)
    x, source = (torch.randn(n, 3, generator=generator) * 3 for n in (rows, count))
    if dtype.is_floating_point:
        x[:1, :1], source[:1, 1:2] = torch.nan, torch.nan
    return x.to(dtype), torch.randint(max(rows, 1), (count,), generator=generator), source.to(dtype)


def spread(i):
    return i[:, None].expand(-1, 3)


CASES = {
    "negative": lambda x, i, s: (x[-1 - i], x[-1 - i, i % 3 - 3], x.take(-1 - i)),
    "gather": lambda x, i, s: (x.gather(0, spread(i)[:, :2]), x.take_along_dim(i[:, None], 0)),
    "index_select": lambda x, i, s: (x.index_select(0, i), F.embedding(spread(i), x)),
    "masks": lambda x, i, s: (x[x > 0], x[x[:, 1] > 0, 1:], x.masked_select(x[:, :1] < 0)),
    "nonzero": lambda x, i, s: (x.relu().nonzero(), torch.where(x > 0)),
    "nonzero_static": lambda x, i, s: x.relu().nonzero_static(size=5, fill_value=-2),
    "combinations": lambda x, i, s: (
        torch.combinations(i, 3),
        torch.combinations(i, 2, with_replacement=True),
    ),
    "masked_fill": lambda x, i, s: x.masked_fill(x[:, 1:2] > 0, -torch.inf),
    "masked_scatter": lambda x, i, s: x.masked_scatter(x > 0, x.flip(0)),
    "assign_to_mask": lambda x, i, s: assigned(x, x > 0, x[x > 0] * 2),
    "assign_row_to_mask": lambda x, i, s: assigned(x, x[:, 1] > 0, torch.arange(3.0)),
    "fill_diagonal": lambda x, i, s: x.clone().fill_diagonal_(5, wrap=True),
    "accumulate": lambda x, i, s: (
        x.index_put((-1 - i,), s, accumulate=True),
        x.index_put((i[:, None] - x.size(0), torch.tensor([-1, 0, 2])), s, accumulate=True),
        x.put(i, s[:, 0], accumulate=True),
    ),
    "scatter": lambda x, i, s: (x.scatter(0, spread(i), 2), x.scatter_add(0, i[:, None], s)),
    "index_add": lambda x, i, s: (x.index_add(0, i, s, alpha=-2), x.index_fill(0, i, 7)),
    "repeat": lambda x, i, s: (s.repeat_interleave(i, 0), s.repeat_interleave(2, 0)),
    "one_hot": lambda x, i, s: F.one_hot(i, 9),
    "bincount": lambda x, i, s: (i.bincount(minlength=2), i.bincount(s[:, 0]).float()),
}
AXES = {"dynamic_shapes": ({0: "rows"}, {0: "count"}, {0: "count"})}


@pytest.mark.parametrize("name", CASES)
def test_any_size(name):
    sizes = (4, 6), (7, 3), (1, 1), (3, 0), (0, 0)
    check_export(CASES[name], *(inputs(*pair) for pair in sizes), **AXES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.bool], ids=str)
def test_scatter_reduce(dtype):
    def reductions(x, i, s):
        names = ["sum", "prod", "amax", "amin", *["mean"] * (dtype != torch.bool)]
        options = [(name, keep) for name in names for keep in (True, False)]
        return [x.scatter_reduce(0, spread(i), s, n, include_self=keep) for n, keep in options]

    check_export(reductions, inputs(4, 6, dtype), inputs(5, 9, dtype), rtol=4e-3, atol=4e-3, **AXES)


@pytest.mark.parametrize("seed", range(12))
def test_mixed_indices(seed):
    pick = random.Random(seed).choice
    kinds = [slice(None), slice(1, None), "rows", "grid", "mask", 1]
    layout = [pick(kinds), pick(kinds), pick(kinds[2:5]), pick(kinds)]

    def read_and_write(x, rows, mask):
        tensors = {"rows": rows, "grid": rows[:, None], "mask": mask}
        index = tuple(tensors[item] if isinstance(item, str) else item for item in layout)
        return x[index], assigned(x, index, -x[index]), assigned(x, index, 0.5)

    x = torch.arange(81.0).view(3, 3, 3, 3)
    first = x, torch.tensor([-1, 0]), torch.tensor([True, False, True])
    check_export(read_and_write, first, (x, torch.tensor([1, -3]), torch.tensor([0, 1, 1]).bool()))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bag_with_empty_bags_and_padding(mode):
    def bags(weight, indices, offsets):
        return F.embedding_bag(indices, weight, offsets, mode=mode, padding_idx=-1)

    weight = torch.arange(-6.0, 6.0).view(4, 3)
    check_export(
        bags,
        (weight, torch.tensor([0, 3, 1, 1, 2]), torch.tensor([0, 2, 2])),
        (weight, torch.tensor([3, 0, 1]), torch.tensor([0, 0, 1, 3])),
        dynamic_shapes=({}, {0: "n"}, {0: "bags"}),
    )


def test_assigning_a_number_to_a_mask_counts_nothing():
    program = check_export(lambda x: assigned(x, x > 0, 1.0), inputs(4, 0)[:1])
    assert op_types(program) == ["Greater", "Where"]


def test_assigning_a_fixed_number_of_rows_to_a_mask():
    x, rows = torch.zeros(4, 3), torch.arange(6.0).view(2, 3)
    masks = torch.tensor([[1, 0, 0, 1], [0, 1, 1, 0]]).bool()
    check_export(assigned, *((x, mask, rows) for mask in masks))


@pytest.mark.parametrize("axes", [{}, {0: "rows"}])
def test_clipping_by_max_norm_is_no_extra_output_but_other_writes_are(axes):
    example = torch.arange(-6.0, 6.0).view(4, 3) / 3, torch.tensor([0, 2, 0])
    for prepared, outputs in ((lambda w: w, 1), (lambda w: w.mul_(2), 2)):
        program = check_export(
            lambda w, i, prepared=prepared: F.embedding(i, prepared(w), max_norm=1.5),
            example,
            dynamic_shapes=(axes, {}),
        )
        assert len(program.model.graph.outputs) == outputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("padding", [None, 1])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_whose_last_offset_falls_short(mode, padding, dtype):
    check_export(
        lambda *x: F.embedding_bag(*x, mode=mode, include_last_offset=True, padding_idx=padding),
        (
            torch.tensor([0, 1, 2, 0, 3]),
            torch.arange(8).view(4, 2).to(dtype),
            torch.tensor([0, 2, 4]),
        ),
    )


@pytest.mark.parametrize("reduce", ["sum", "mean", "prod", "max", "min"])
def test_segment_reduce_with_an_empty_segment(reduce):
    def segments(x, lengths):
        return [torch.segment_reduce(x, reduce, lengths=lengths, initial=n) for n in (None, 2)]

    x = inputs(5, 0)[0]
    check_export(segments, (x, torch.tensor([2, 0, 3])), (x, torch.tensor([0, 5, 0])))


def test_a_refusal_names_the_opset_that_the_whole_operator_needs():
    example = torch.arange(4.0), torch.tensor([1, 3])  # sums need opset 16, and minima 18
    with pytest.raises(ExportError, match=r"needs opset 18 .* the model has opset 13"):
        check_export(
            lambda x, n: torch.segment_reduce(x, "min", lengths=n), example, opset_version=13
        )


@pytest.mark.parametrize("shape", [(4, 3), (4,)])
def test_a_copy_under_one_mask_counts_nothing(shape):
    def copy(x, y, mask):
        x, y = x.clone(), y.clone()
        chosen = y[mask]
        y += 1
        x[mask] = chosen
        return x, y

    def shift(x, y, mask):
        return x.index_put((mask,), y[mask.flip(0)]), x.index_put((mask,), y[mask], accumulate=True)

    calls = [(torch.randn(4, 3), torch.randn(4, 3), torch.rand(shape) < p) for p in (0.5, 0, 1)]
    assert "NonZero" not in op_types(check_export(copy, *calls))
    check_export(shift, *calls)
