"""Dead work in small models: what may be skipped, and what only looks as if it might."""

import math

import numpy as np
import pytest
import torch
from padding_kit import (
    AXES,
    LOWEST,
    MASKS,
    ODD_MASKS,
    Encoder,
    assert_matches,
    call,
    export,
    filled,
    keys,
    mean,
    rows_in_layers,
)
from torch import nn
from torch.nn import functional as F

import onnxsmith
from onnxsmith.optimizer.dead_work import sequences
from onnxsmith.optimizing import OptimizePass

PADDED = ODD_MASKS[[0, 0]]  # 10 of its 24 tokens are kept


def distances(mask):
    places = torch.arange(mask.shape[1])
    return places[:, None] - places


@pytest.fixture(autouse=True)
def loop_on_short_sequences(monkeypatch):
    monkeypatch.setattr(sequences, "_TURN_COST", 16 * 4)


def optimized(module, **options):
    """The model, and the account of its dead work."""
    model = export(module, target="onnx").model
    optimizer = OptimizePass(target="onnxruntime", **options)
    optimizer.call(model)
    return model, optimizer.dead_work


SKIPPABLE = {
    "added": Encoder(lambda s, m: s + (1 - keys(m).float()) * LOWEST),
    "infinite": Encoder(lambda s, m: s.masked_fill(keys(m) == 0, -math.inf)),
    "both sides": Encoder(lambda s, m: s.masked_fill(keys(m) * keys(m).mT == 0, LOWEST)),
    "causal, NaN": Encoder(
        lambda s, m: s.masked_fill((keys(m) == 0) | (distances(m) < 0), -math.inf)
    ),
    "two masks": Encoder(
        lambda s, m: s.masked_fill(distances(m) < 0, LOWEST) + (1 - keys(m).float()) * LOWEST
    ),
    "with a bias": Encoder(lambda s, m: filled(s - distances(m).abs(), m)),
    "first token": Encoder(pooling=lambda x, m: x[:, 0]),
    "two tokens": Encoder(pooling=lambda x, m: x[:, :2]),
    "maximum": Encoder(pooling=lambda x, m: x.masked_fill(m[..., None] == 0, -9).amax(1)),
    "product": Encoder(pooling=lambda x, m: m[:, None].float() @ x),
    "gathered": Encoder(
        pooling=lambda x, m: x.gather(1, m.argmax(1)[:, None, None].expand(-1, 1, 16))
    ),
    "first and mean": Encoder(pooling=lambda x, m: x[:, 0] + mean(x, m)),
    "wiped between": Encoder(between=lambda x, m: x * m[..., None] + 1),
    "positions between": Encoder(between=lambda x, m: x + torch.arange(m.shape[1])[:, None]),
    "halves between": Encoder(between=lambda x, m: torch.cat([x[..., 8:], -x[..., :8]], -1)),
}


@pytest.mark.parametrize("skip", [[], ["fuse_attention"]], ids=["fused", "spelled out"])
@pytest.mark.parametrize("name", SKIPPABLE)
def test_padding_is_skipped(name, skip):
    model, _ = optimized(SKIPPABLE[name], skip=skip)
    assert max(rows_in_layers(model, PADDED)) == 10
    assert_matches(model, SKIPPABLE[name])


@pytest.mark.parametrize(
    "options", [{"opset_version": 13}, {"opset_version": 17}, {"precision": "fp16"}], ids=str
)
def test_with_other_options(options):
    model = export(module := Encoder(), **options).model
    assert max(rows_in_layers(model, PADDED)) == 10
    assert_matches(model, module, MASKS[:8], 0.02 if "precision" in options else 2e-4)


@pytest.mark.parametrize(
    "module",
    [
        Encoder(lambda s, m: s.masked_fill((keys(m) == 0) | (distances(m).abs() > 1), LOWEST),
                lambda x, m: x[:, 0]),
        Encoder(lambda s, m: s.masked_fill((keys(m) == 0) & (distances(m) != -1), LOWEST)),
        Encoder(pooling=lambda x, m: mean(x, 1 - m)),
        Encoder(pooling=lambda x, m: x[:, -1]),
        Encoder(lambda s, m: filled(s, m + m[:1].sum(0))),
    ],
    ids=["window", "sees the next", "pools padding", "end", "another's mask"],
)  # fmt: skip
def test_padding_that_is_read_stays_live(module):
    model, found = optimized(module)
    assert found.packed
    assert_matches(model, module, [mask for mask in MASKS if mask.size])


@pytest.mark.parametrize(
    ("module", "obstacle"),
    [
        (Encoder(pooling=lambda x, m: x), "has a value for each token"),
        (Encoder(pooling=lambda x, m: x.mean(1)), "may let padding into"),
        (Encoder(pooling=lambda x, m: (x * m[..., None] + x).sum(1)), "may let padding into"),
        (Encoder(between=lambda x, m: x.cumsum(1)), "CumSum"),
        (Encoder(between=lambda x, m: x - x.mean(0)), "may let padding into"),
        (Encoder(between=lambda x, m: x.flip(1)), "may let padding into"),
        (Encoder(between=lambda x, m: F.avg_pool1d(x.mT, 3, 1, 1).mT), "AveragePool"),
        (Encoder(lambda s, m: s + (1 - keys(m)) * -10000.0), "only lowers the scores"),
        (Encoder(lambda s, m: filled(s, m).tanh()), "cannot be told from its scores"),
    ],
)
def test_what_prevents_it_is_named(module, obstacle):
    model, found = optimized(module)
    assert not found.packed and obstacle in str(found)
    assert_matches(model, module, MASKS[:4])


def test_nothing_is_said_of_a_model_without_a_mask():
    assert not str(optimized(Encoder(lambda s, m: s, lambda x, m: x))[1])


def test_masks_with_other_numbers_than_0_and_1():
    module = SKIPPABLE["added"]
    assert_matches(export(module).model, module, [np.array([[1, 2, 0, 0], [-1, 1, 0, 1]])])


@pytest.mark.parametrize("rows", [[0], [0, 1], [0] * 12])
def test_fixed_sizes(rows):
    model = export(module := Encoder(), None, ODD_MASKS[rows]).model
    assert max(rows_in_layers(model, ODD_MASKS[rows])) == 5 * len(rows)
    assert_matches(model, module, [ODD_MASKS[[row] * len(rows)] for row in range(7)])


class TorchEncoder(nn.Module):
    """Its layers keep the tokens ahead of the sequences, and True marks padding."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(50, 16)
        self.layers = nn.ModuleList(nn.TransformerEncoderLayer(16, 2, 24) for _ in range(2))
        self.eval()

    def forward(self, ids, mask):
        x = self.embedding(ids.T)
        for layer in self.layers:
            x = layer(x, src_key_padding_mask=mask == 0)
        return mean(x.transpose(0, 1), mask)


def test_tokens_ahead_of_sequences():
    model = export(module := TorchEncoder()).model
    assert max(rows_in_layers(model, PADDED)) == 10
    assert_matches(model, module, MASKS[:8])


@pytest.mark.parametrize(
    ("pooling", "rows"),
    [
        (lambda x, m: x[:, 0], 2),
        (lambda x, m: x[:, -1], 2),
        (lambda x, m: x[:, -3:], 6),
        (lambda x, m: x[:, [2, 0]], 4),
        (lambda x, m: x[torch.arange(m.shape[0]), m.sum(1) - 1], 2),
        (lambda x, m: x[:, 1:], 24),
        (lambda x, m: x[:, 0] + x.sum(1), 24),
    ],
)
def test_slices_move_up(pooling, rows):
    module = Encoder(lambda s, m: s, pooling)
    model = export(module).model
    assert rows_in_layers(model, PADDED)[-1] == rows
    assert_matches(model, module)


@pytest.mark.parametrize(
    ("skipped", "absent"), [("attend_by_sequence", "Loop"), ("pack_tokens", "NonZero")]
)
def test_a_pass_can_be_left_out(skipped, absent):
    assert absent in {node.op_type for node in optimized(Encoder())[0].graph.all_nodes()}
    model, _ = optimized(module := Encoder(), skip=[skipped])
    assert absent not in {node.op_type for node in model.graph.all_nodes()}
    assert_matches(model, module, MASKS[:8])


def test_optimizing_twice():
    model = export(module := Encoder()).model
    assert_matches(onnxsmith.optimize(model, target="onnxruntime"), module, MASKS[:8])


def test_input_checks_still_hold():
    model, feeds = export(Encoder(), AXES).model, call(PADDED)
    feeds = {"ids": feeds["ids"].numpy(), "mask": PADDED[:1]}
    with pytest.raises(onnxsmith.OnnxsmithError):
        onnxsmith.ops.Session(model, optimize=True).run(feeds)


def test_float64_masks_beyond_the_range_of_float32():
    module = Encoder(
        lambda s, m: s.masked_fill(keys(m) * keys(m).mT == 0, -1e300), lambda x, m: x[:, 0]
    )
    model, found = optimized(module.double())
    assert found.packed
    assert_matches(model, module, MASKS[:4])


STEPS = [
    lambda x, m: x.softmax(-1),
    lambda x, m: x - x.amax(-1, keepdim=True),
    lambda x, m: x.unflatten(-1, (4, 4)).mT.flatten(2),
    lambda x, m: x.unflatten(-1, (2, 8)).permute(2, 1, 0, 3).sin().permute(2, 1, 0, 3).flatten(2),
    lambda x, m: x.transpose(0, 1).flatten(0, 1).tanh().unflatten(0, m.mT.shape).transpose(0, 1),
    lambda x, m: torch.stack([x, x * m[..., None]]).sum(0),
    lambda x, m: torch.cat(x.chunk(2, -1)[::-1], -1),
    lambda x, m: x[..., torch.arange(16) % 5],
    lambda x, m: x.cumsum(-1),
    lambda x, m: x + m.sum(1)[:, None, None] + m.cumsum(1)[..., None],
    lambda x, m: x.where(m[..., None] == 0, 2 * x),
    lambda x, m: x + x[:, :1],
    lambda x, m: x + x[:, -1:],
    lambda x, m: x + mean(x, m)[:, None],
    lambda x, m: x + mean(x, 1 - m)[:, None],
    lambda x, m: (x * m[..., None]).cumsum(1),
    lambda x, m: x.masked_fill(m[..., None] == 0, 1).roll(1, 1),
    lambda x, m: x + x[:1],
    lambda x, m: x.transpose(0, 1).reshape(x.shape),
    lambda x, m: x.mT.reshape(x.shape),
]


@pytest.mark.parametrize("seed", range(20))
def test_random_steps_between_the_layers(seed):
    random = np.random.default_rng(seed)
    first, second = STEPS[seed % len(STEPS)], random.choice(STEPS[:15])
    like = random.choice(list(SKIPPABLE.values()))
    module = Encoder(like.masking, like.pooling, lambda x, m: second(first(x, m), m))
    shapes = [AXES, None][seed % 3 == 0]
    masks = MASKS[:4] if shapes else [ODD_MASKS, 1 - ODD_MASKS]
    assert_matches(export(module, shapes, ODD_MASKS).model, module, masks, 2e-3)
