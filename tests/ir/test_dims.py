import operator
import random

import pytest

from onnxsmith.diagnostics import GraphError
from onnxsmith.ir import dims
from onnxsmith.ir.dims import Symbol, bounds, substitute

A, B = Symbol("a"), Symbol("b")
a, b = A.dim, B.dim


def random_expression(rng, depth):
    """A function of two sizes that works on ints and on dims."""
    if depth == 0:
        constant = rng.randint(-4, 9)
        return rng.choice([lambda x, y: x, lambda x, y: y, lambda x, y: constant])
    left, right = random_expression(rng, depth - 1), random_expression(rng, rng.randrange(depth))
    if rng.random() < 0.4:
        divide, by = rng.choice([operator.floordiv, operator.mod]), rng.choice([-3, 2, 3, 4, 8])
        return lambda x, y: divide(left(x, y), by)
    combine = rng.choice([operator.add, operator.sub, operator.mul, dims.minimum, dims.maximum])
    return lambda x, y: combine(left(x, y), right(x, y))


def test_normal_forms_and_bounds_agree_with_integers():
    rng = random.Random(0)
    for _ in range(1500):
        expression = random_expression(rng, rng.randint(1, 4))
        dim = expression(a, b)
        low, high = bounds(dim)
        for _ in range(8):
            x, y = rng.randrange(20), rng.randrange(20)
            assert substitute(dim, {A: x, B: y}) == expression(x, y)
            assert low <= expression(x, y) <= high


def test_what_is_provable():
    assert (a * b * 12 + a * 4) // (a * 4) == 3 * b + 1
    assert (a // 2) // 2 == a // 4
    assert (a + (4 - a % 4) % 4) % 4 == 0
    assert bounds(a % 4) == (0, 3)
    assert dims.less_equal(dims.minimum(a, 512), a)
    assert dims.broadcast(a, dims.minimum(a, 512)) == a
    assert dims.solve(a + b - 7, A) == 7 - b
    assert str(2 * (a // 4) - b + 1) == "2*(a//4) - b + 1"


def test_cannot_tell_is_an_answer_of_its_own():
    assert dims.equal(a, b) is None
    assert dims.equal(a, a + 1) is False
    assert dims.broadcast(a, b) not in (a, b)
    with pytest.raises(GraphError, match="dynamic"):
        assert a < 3
