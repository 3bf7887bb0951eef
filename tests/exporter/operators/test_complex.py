"""Complex tensors, against eager PyTorch."""

import pytest
import torch
from export_kit import check_export, module, op_types

functional = torch.nn.functional


def numbers(*sizes, seed=0):
    return torch.randn(sizes, dtype=torch.complex64, generator=torch.Generator().manual_seed(seed))


def written(z, w):
    z, pairs = z.clone(), torch.view_as_real(w).clone()
    z[:, :2] = w[:, 1:]
    z.real.mul_(2)
    z.imag[:, 0] = 3
    torch.view_as_real(z)[..., 0] += 1
    z.conj().add_(1j)
    z.conj().resolve_conj().zero_()
    torch.view_as_complex(pairs).mul_(z)
    return z, pairs


CASES = {
    "sums": lambda z, w: (z + w, z - 2 * w, 1 - z, z + 1j, z.real + w, z.sum(0), z.cumsum(1), -z),
    "products": lambda z, w: (z * w, z * 2j, z.real * w, z.real * (1 + 2j), z * w.real.double()),
    "quotients": lambda z, w: (z / w, z / 2, z / 1j, 1 / z, z.real / w, z / w.real, z.mean(1)),
    "parts": lambda z, w: (z.abs(), z.angle(), z.sgn(), z.conj(), torch.polar(z.real, w.imag)),
    "powers": lambda z, w: (z**2, z**w, z**-1.5, 2**z, z.sqrt(), z.exp(), z.log(), z.square()),
    "waves": lambda z, w: (z.sin(), z.cos(), z.tan(), z.sinh(), z.cosh(), z.tanh()),
    "layout": lambda z, w: (z.T, z.mH, z.flatten(), z[:, 1], z[None].flip(1), *z.split([1, 2], 1)),
    "joins": lambda z, w: (torch.cat([z, w.real]), torch.stack([z, w], 1), z.roll(1, 0), z.tril()),
    "axes": lambda z, w: (
        z[None].movedim(2, 0),
        z.diag_embed(1),
        z.repeat(2, 1),
        z.unfold(1, 2, 1),
    ),
    "fills": lambda z, w: (
        functional.pad(z, (1, 2), value=3),
        z.masked_fill(w.real > 0, 2 - 1j),
        torch.where(w.real > 0, z, 1),
        torch.ones_like(z),
        z.new_full((2,), 1 + 2j),
        z.new_zeros(2),
    ),
    "indexing": lambda z, w: (z[:, [2, 0]], z[w.real > 0], z.gather(1, w.real.argsort(1))),
    "matrices": lambda z, w: (
        z @ w.mH,
        torch.einsum("ij,kj,ij->ik", z, w, z),
        functional.linear(z, w, w[:, 0]),
        torch.vdot(z[:, 0], w[:, 0]),
        torch.linalg.solve(z.mH @ z + torch.eye(3), w.T),
        torch.linalg.inv(z.mH @ z + torch.eye(3)),
    ),
    "casts": lambda z, w: (z.to(torch.complex128), z.real.to(z.dtype), z.bool(), z == w, z != z),
    "norms": lambda z, w: (
        z.norm(),
        z.var(1),
        z.std(),
        torch.full_like(z, 2, dtype=torch.float64),
        torch.linalg.vector_norm(z, 1, dim=1),
    ),
    "writes": written,
}


@pytest.mark.parametrize("name", CASES)
def test_matches_eager_at_any_length(name):
    runs = [(numbers(n, 3), numbers(n, 3, seed=1)) for n in (4, 1, 7)]
    model = module(lambda self, z, w: CASES[name](z, w))
    check_export(model, *runs, dynamic_shapes=({0: "n"}, {0: "n"}))


def test_zeros_the_negative_axis_and_numbers_whose_squares_overflow():
    z = torch.complex(
        torch.tensor([0, -4, -4, 3e30, 1e-30, 0]), torch.tensor([0, 0, -0.0, 4e30, -1e-30, 2])
    )
    model = module(
        lambda self, z: (
            z.abs(),
            z.angle(),
            z.sqrt(),
            z.sgn(),
            z[1:] / z[1:].abs(),
            z[1:] / z[1:].conj(),
        )
    )
    check_export(model, (z,), atol=1e-6, rtol=1e-5)


def test_rotary_embedding_with_a_complex_buffer():
    def forward(self, x):
        pairs = torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2))
        return torch.view_as_real(pairs * self.turns[: x.shape[1], None]).flatten(3)

    model = module(forward, turns=numbers(16, 4).sgn())
    runs = [(numbers(2, n, 3, 8).real.contiguous(),) for n in (5, 1, 16)]
    program = check_export(model, *runs, dynamic_shapes=({1: "seq"},))
    assert op_types(program).count("Mul") == 4
