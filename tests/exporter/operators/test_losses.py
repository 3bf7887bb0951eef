"""Losses and distances, with a dynamic batch."""

import math

import pytest
import torch
import torch.nn.functional as F
from export_kit import check_export

REDUCTIONS = ("none", "mean", "sum")
WEIGHT = torch.tensor([0.5, 1.0, 2.0, 0.0])


def classes(n, *trailing):
    return torch.randn(n, 4, *trailing) * 30, torch.randint(4, (n, *trailing))


def chances(n):
    return torch.randn(n, 4) * 50, torch.rand(n, 4).round(decimals=1)


def signs(n):
    return torch.randn(n, 4), torch.randn(n, 4).sign()


LOSSES = [
    (F.cross_entropy, classes, {}),
    (F.cross_entropy, classes, {"weight": WEIGHT, "ignore_index": 1, "label_smoothing": 0.2}),
    (F.cross_entropy, lambda n: classes(n, 2, 3), {"weight": WEIGHT, "label_smoothing": 0.1}),
    (F.cross_entropy, chances, {"weight": WEIGHT, "label_smoothing": 0.1}),
    (F.nll_loss, lambda n: (torch.full((n, 4), -math.inf), torch.full((n,), -100)), {}),
    (F.multi_margin_loss, classes, {"p": 2, "weight": WEIGHT}),
    (F.multilabel_margin_loss, lambda n: (torch.randn(n, 4), torch.randint(-1, 4, (n, 4))), {}),
    (F.binary_cross_entropy, lambda n: (torch.rand(n, 4).round(), torch.rand(n, 4)), {}),
    (F.binary_cross_entropy_with_logits, chances, {"weight": WEIGHT, "pos_weight": WEIGHT}),
    (F.kl_div, chances, {}),
    (F.smooth_l1_loss, signs, {"beta": 0.0}),
    (F.huber_loss, signs, {"delta": 0.7}),
    (F.soft_margin_loss, signs, {}),
    (F.hinge_embedding_loss, signs, {}),
]


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize(("loss", "make", "options"), LOSSES)
def test_losses(loss, make, options):
    torch.manual_seed(0)
    check_export(
        lambda x, target: [loss(x, target, reduction=how, **options) for how in REDUCTIONS],
        *(make(n) for n in (3, 1, 8)),
        dynamic_shapes=({0: "batch"}, {0: "batch"}),
    )


@pytest.mark.parametrize("padded", [True, False])
def test_ctc(padded):
    def make(frames, lengths):
        targets = torch.randint(1, 3, (len(lengths), 4) if padded else (sum(lengths),))
        scores = torch.randn(max(frames), len(frames), 3).log_softmax(2)
        return scores, targets, torch.tensor(frames), torch.tensor(lengths)

    def forward(*args):
        return F.ctc_loss(*args, reduction="none"), F.ctc_loss(*args, zero_infinity=True)

    torch.manual_seed(0)
    axes = ({0: "time", 1: "batch"}, {0: "batch" if padded else "labels"}, *[{0: "batch"}] * 2)
    check_export(forward, make([9, 2, 5], [4, 3, 0]), make([7, 6], [1, 3]), dynamic_shapes=axes)


@pytest.mark.parametrize("p", [0.0, 1.0, 2.0, 2.5, math.inf])
def test_distances(p):
    def forward(x):
        return torch.cdist(x, x, p), F.pdist(x, p), F.pairwise_distance(x, x[:1], p)

    check_export(
        forward, *[(torch.randn(n, 3) * 10,) for n in (4, 1, 7)], dynamic_shapes=({0: "n"},)
    )


def test_cosine_similarity_of_zero_vectors():
    x = torch.tensor([[0.0, 0.0], [1e-12, 0.0], [3.0, 4.0]])
    check_export(lambda a, b: F.cosine_similarity(a, b), (x, x[:, :1].clone()))
