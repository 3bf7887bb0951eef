"""Recurrent layers at any length and batch size."""

from functools import partial

import pytest
from export_kit import check_export, module, op_types
from torch import nn, randn, tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from onnxsmith.diagnostics import OnnxsmithError

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")
KINDS = [
    nn.LSTM,
    nn.GRU,
    nn.RNN,
    partial(nn.RNN, nonlinearity="relu"),
    partial(nn.LSTM, proj_size=2),
]
DEEP = {"num_layers": 2, "bidirectional": True, "batch_first": True}


@pytest.mark.parametrize("options", [{"bias": False}, DEEP])
@pytest.mark.parametrize("kind", KINDS)
def test_layers(kind, options):
    sizes = [(2, 5), (1, 1), (4, 3)]
    calls = ((randn(*size, 3),) for size in sizes)
    check_export(kind(3, 4, **options).eval(), *calls, dynamic_shapes=({0: "a", 1: "b"},))


@pytest.mark.parametrize("kind", KINDS[:3])
def test_float64(kind):
    layer = kind(3, 4, **DEEP).double().eval()
    check_export(layer, (randn(2, 5, 3).double(),), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("opset", [13, 22])
def test_unbatched_with_a_given_state(opset):
    calls = ((randn(n, 3), (randn(1, 4), randn(1, 4))) for n in (5, 1))
    axes = ({0: "time"}, (None, None))
    check_export(nn.LSTM(3, 4).eval(), *calls, dynamic_shapes=axes, opset_version=opset)


def test_an_empty_batch_is_refused_before_it_runs():
    program = check_export(nn.GRU(3, 4).eval(), (randn(5, 2, 3),), dynamic_shapes=({1: "n"},))
    with pytest.raises(OnnxsmithError, match="empty batch"):
        program(randn(5, 0, 3))


def test_large_weights_are_reordered_ahead_of_time():
    program = check_export(nn.LSTM(300, 256).eval(), (randn(2, 1, 300),))
    assert not {"Slice", "Concat", "Reshape"} & set(op_types(program))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_cells(kind):
    layer = module(lambda self, x: self.cell(x, self.cell(x)), cell=kind(3, 4))
    check_export(layer, (randn(2, 3),), (randn(1, 3),), dynamic_shapes=({0: "n"},))


def batches(*all_lengths):
    return [(randn(len(lengths), 5, 3), tensor(lengths)) for lengths in all_lengths]


@pytest.mark.parametrize("kind", KINDS)
def test_packed_sequences(kind):
    def forward(self, x, lengths):
        packed, state = self.rnn(pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        return packed.data, state, pad_packed_sequence(packed, True, -1.0)

    check_export(
        module(forward, rnn=kind(3, 4, **DEEP)),
        *batches([2, 5, 3], [1], [3, 1, 2, 4]),
        dynamic_shapes=({0: "n"}, {0: "n"}),
    )


def test_packed_sequences_with_a_state_and_a_total_length():
    def forward(self, x, lengths):
        state = x[None, :, 0], x[None, :, 1]
        packed, _ = self.rnn(pack_padded_sequence(x, lengths, True), state)
        return pad_packed_sequence(packed, True, total_length=x.shape[1])[0] + x

    program = check_export(
        module(forward, rnn=nn.LSTM(3, 3)),
        *batches([4, 2], [5, 5, 1]),
        (randn(1, 8, 3), tensor([6])),
        dynamic_shapes=({0: "n", 1: "time"}, {0: "n"}),
    )
    assert "If" not in op_types(program)
