"""Writes in place, through views, to inputs and to buffers."""

import random

import pytest
import torch
import torch.nn.functional as F
from export_kit import check_export, module
from torch import randn

import onnxsmith
from onnxsmith.diagnostics import ExportError

EDITS = [
    lambda y: y[:, 1:].relu_(),
    lambda y: y.__setitem__(0, 3.0),
    lambda y: y.__setitem__((slice(None), -1), y[:, 0] * 2),
    lambda y: y.view(-1).add_(1),
    lambda y: y.t()[1].mul_(2),
    lambda y: y.t().reshape(-1).add_(7),
    lambda y: y.t().contiguous().add_(7),
    lambda y: y.contiguous().sub_(2),
    lambda y: y.diagonal().zero_(),
    lambda y: y.split(2, 1)[1].neg_(),
    lambda y: y[None].permute(2, 0, 1)[::2].fill_(0.5),
    lambda y: F.dropout(y, 0.5, training=False).add_(1),
    lambda y: y.float().detach().clamp_(-1, 1),
    lambda y: y.double().add_(1),
    lambda y: y.data.mul_(3),
    lambda y: y.masked_fill_(y > 0.5, -2),
    lambda y: y.__setitem__(y < 0, 0.25),
    lambda y: torch.add(y, 1, out=y),
    lambda y: torch._foreach_mul_([y[0], y[1]], 2),
    lambda y: y[1:].copy_(y[0].clone().int()),
]


@pytest.mark.parametrize("seed", range(len(EDITS)))
def test_edits_reach_the_base_and_earlier_views(seed):
    edits = [EDITS[seed], *random.Random(seed).sample(EDITS, 2)]

    def forward(x):
        y = x.clone()
        row, column = y[0], y.t()[2]
        for edit in edits:
            edit(y)
        return y, row, column

    check_export(forward, (randn(3, 4),), (randn(5, 4),), dynamic_shapes=({0: "n"},))


def test_changes_of_shape_in_place():
    def forward(x):
        y = x + 1
        earlier = y[0]
        y.t_().unsqueeze_(0).mul_(2)
        return y, earlier

    check_export(forward, (randn(2, 3),))


def test_written_inputs_and_buffers_are_extra_outputs():
    def forward(self, x):
        self.total.add_(x.sum())
        x.mul_(2)
        return x + self.total

    model, x = module(forward, total=torch.ones(())), torch.ones(3)
    program = onnxsmith.export(model, (x,))
    assert [v.name for v in program.model.graph.outputs] == ["output", "x_updated", "total_updated"]
    assert [value.tolist() for value in program(x)] == [[6.0] * 3, [2.0] * 3, 4.0]
    assert model.total == 1 and x.tolist() == [1.0] * 3


def test_assigning_to_data_is_refused():
    def forward(x):
        x.data = x * 2
        return x

    with pytest.raises(ExportError, match=r"\.data"):
        onnxsmith.export(forward, (randn(2),))


def test_a_scratch_buffer_is_no_output():
    model = module(lambda self, x: self.scratch.copy_(x * 2) + 1)
    model.register_buffer("scratch", torch.zeros(2), persistent=False)
    assert len(check_export(model, (randn(2),)).model.graph.outputs) == 1


def test_running_statistics_in_inputs_are_updated_only_through_clones():
    def normalize(x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True), mean, variance

    example = randn(4, 3), torch.zeros(3), torch.ones(3)
    with pytest.raises(ExportError, match="running statistics that are model inputs"):
        check_export(normalize, example)
    check_export(lambda x, *running: normalize(x, *(each.clone() for each in running)), example)


@pytest.mark.parametrize(
    "view",
    [
        lambda y: y.expand(3, -1, -1)[0],
        lambda y: y[None].expand(2, -1, -1).transpose(0, 1)[:, 0],
        lambda y: y.broadcast_to(2, *y.shape)[0, :1],
        lambda y: torch.broadcast_tensors(y, y.new_ones(2, 1, 1))[0][0],
        lambda y: y.unfold(1, 3, 1)[:, 0],
        lambda y: y.as_strided((2, 3), (1, 1))[0],
    ],
)
def test_a_write_to_one_copy_of_a_repeated_element(view):
    def forward(x):
        y = x.clone()
        view(y).mul_(2).add_(1)
        return y

    check_export(forward, (torch.randn(2, 5),), (torch.randn(4, 5),), dynamic_shapes=({0: "n"},))


def test_a_reshape_of_an_axis_that_repeats_only_at_other_sizes():
    def forward(x):
        rows = x[0].clone()
        repeated = rows.expand(len(x), -1)
        flat = repeated.reshape(-1)  # a view of one row, and a copy of several
        rows.zero_()
        return flat + 1

    check_export(forward, (torch.randn(1, 4),), (torch.randn(3, 4),), dynamic_shapes=({0: "n"},))
