"""Factorizations and solvers, against eager PyTorch, at sizes other than the example's."""

import pytest
import torch
from export_kit import check_export, module

import onnxsmith

linalg = torch.linalg


def noise(*sizes):
    generator = torch.Generator().manual_seed(sum(sizes))
    return torch.randn(sizes, dtype=torch.float64, generator=generator)


def positive(a):
    return a @ a.mT + torch.eye(a.shape[-2], dtype=a.dtype)


def svd_facts(a, full=False):
    """What does not depend on the choice of signs."""
    u, s, vh = linalg.svd(a, full)
    count = s.shape[-1]
    return s, u[..., :count] * s[..., None, :] @ vh[..., :count, :], u.mT @ u, vh @ vh.mT


def eigh_facts(a):
    values, vectors = linalg.eigh(a, "U")
    return values, vectors * values[..., None, :] @ vectors.mT, vectors.mT @ vectors


SQUARE = {
    "inverse": lambda a: (linalg.inv(a), linalg.matrix_power(a, -3)),
    "solve": lambda a: (linalg.solve(a, a.sum(-2)), linalg.solve(a, a.exp(), left=False)),
    "determinant": lambda a: (a.det(), *a.slogdet(), a.logdet()),
    "cholesky": lambda a: (root := linalg.cholesky(positive(a)), torch.cholesky_inverse(root)),
    "ldl": lambda a: (*(ld := linalg.ldl_factor(a + a.mT)), linalg.ldl_solve(*ld, a)),
    "eigh": eigh_facts,
    "exp": lambda a: (linalg.matrix_exp(a * 3), linalg.matrix_exp(a * 0)),
}
OBLONG = {
    "lu": lambda a: (*linalg.lu(a), *linalg.lu_factor(a)),
    "qr": lambda a: (*linalg.qr(a), *linalg.qr(a, "complete"), *torch.geqrf(a)),
    "svd": lambda a: (*svd_facts(a), *svd_facts(a, True)),
    "pinv": lambda a: (linalg.pinv(a), linalg.matrix_rank(a), linalg.lstsq(a, a.exp()).solution),
    "norms": lambda a: [linalg.matrix_norm(a, order) for order in ("nuc", "fro", 2, 1)],
}
TIGHT = {"rtol": 1e-8, "atol": 1e-9}


@pytest.mark.parametrize("name", SQUARE)
def test_square_matrices(name):
    runs = [(noise(batch, n, n),) for batch, n in [(2, 3), (5, 12), (1, 1), (0, 4), (2, 0)]]
    model = module(lambda self, a: SQUARE[name](a))
    check_export(model, *runs, dynamic_shapes=({0: "batch", 1: "n", 2: "n"},), **TIGHT)


@pytest.mark.parametrize("name", OBLONG)
def test_oblong_matrices(name):
    runs = [
        (noise(*sizes),) for sizes in [(2, 5, 3), (3, 4, 11), (1, 20, 20), (2, 1, 3), (0, 3, 2)]
    ]
    model = module(lambda self, a: OBLONG[name](a))
    check_export(model, *runs, dynamic_shapes=({0: "batch", 1: "m", 2: "n"},), **TIGHT)


def test_spectra_with_repeated_and_vanishing_values():
    thin = noise(6, 2)
    ones, eye = torch.ones(6, 6).double(), torch.eye(6).double()
    batch = torch.stack([ones, ones * 0, eye, -eye, eye.flip(0), thin @ thin.T])
    model = module(lambda self, a: (*svd_facts(a), *eigh_facts(a), *OBLONG["pinv"](a)[:2]))
    check_export(model, (batch,), **TIGHT)


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_no_square_overflows(scale):
    model = module(lambda self, a: (linalg.svdvals(a), linalg.eigvalsh(a), *linalg.qr(a)))
    check_export(model, (noise(4, 4) * scale,), rtol=1e-8, atol=0)


def test_info_names_the_step_that_failed():
    def forward(self, a):
        infos = [f(a).info for f in (linalg.inv_ex, linalg.cholesky_ex, linalg.ldl_factor_ex)]
        return *infos, a.det(), *a.slogdet(), linalg.cond(a, 1)

    batch = torch.tensor([[[2.0, 0], [0, 1]], [[1, 2], [2, 4]], [[0, 0], [0, 1]], [[0, 1], [1, 0]]])
    check_export(module(forward), (batch,))


def test_oldest_opset():
    model = module(lambda self, a: (linalg.inv(a), linalg.cholesky(positive(a)), linalg.svdvals(a)))
    check_export(model, (noise(2, 3, 3).float(),), opset_version=13)


def test_a_result_that_depends_on_the_signs_of_vectors_is_refused_with_the_reason():
    with pytest.raises(onnxsmith.VerificationError, match="only up to sign"):
        onnxsmith.export(module(lambda self, a: linalg.svd(a).U), (noise(12, 12),))


def test_pivots_are_not_read_without_a_right_hand_side():
    factors = torch.eye(2), torch.tensor([3, 3], dtype=torch.int32)
    check_export(torch.linalg.lu_solve, (*factors, torch.ones(2, 0)))
