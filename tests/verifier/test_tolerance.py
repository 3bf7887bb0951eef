import ml_dtypes
import numpy as np
import pytest

from onnxsmith.verifier import verify
from onnxsmith.verifier.tolerance import Tolerance, coarsened, difference

X = np.random.default_rng(0).standard_normal(1000).astype(np.float32)


def agree(want, got, *variants, **options):
    return difference("y", want, got, Tolerance(**options), lambda: variants).ok


def changed(array, position, value):
    array = array.copy()
    array[position] = value
    return array


@pytest.mark.parametrize("scale", [1e-20, 1e-6, 1.0, 1e3, 1e12])
def test_the_tolerance_follows_the_scale(scale):
    want = X * np.float32(scale)
    assert agree(want, want * np.float32(1 + 1e-6))
    assert not agree(want, want * np.float32(1.002))
    assert not agree(want, np.zeros_like(want))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_may_be_one_step_off(dtype):
    want = X.astype(dtype)
    assert agree(want, coarsened(want, up=True))
    assert not agree(want, (X * 1.1).astype(dtype))


@pytest.mark.parametrize("sentinel", [-1e4, -3e38, -np.inf, np.nan])
def test_masked_elements_do_not_hide_the_others(sentinel):
    want = changed(X, slice(900), sentinel)
    assert agree(want, want.copy())
    assert not agree(want, changed(want, -1, want[-1] + 0.01))
    assert not agree(want, changed(want, 0, 0))
    assert not agree(X, changed(X, 0, sentinel))


@pytest.mark.parametrize(
    ("want", "got"),
    [
        (np.array([2**62]), np.array([2**62 + 1])),
        (np.array(True), np.array(False)),
        (np.array(["a"], object), np.array(["b"], object)),
        (np.array([1 + 1j]), np.array([1 - 1j])),
        (X, X.astype(np.float64)),
        (X, X[None]),
        (X[:0], X[:1]),
        ([X, X], [X]),
        ([X, X], [X, -X]),
        ([{"cat": 0.5}], [{"cat": 0.6}]),
        (None, X),
        (X, [X]),
    ],
)
def test_every_kind_of_value_is_told_apart(want, got):
    assert agree(want, want) and agree(got, got)
    assert not agree(want, got)


def test_the_problem_names_the_worst_element():
    found = difference("y", np.float32([[1, 2, 3]]), np.float32([[1, 2.5, 6]]), Tolerance())
    assert found.problem == "is 6.0, not 3.0, at [0, 2]; 2 of 3 elements differ"
    assert (found.type, found.max_abs, found.max_rel) == ("f32[1, 3]", 3, 1)


def test_sensitivity_excuses_only_what_it_explains():
    noise = np.random.default_rng(1).standard_normal((2, 1000)).astype(np.float32) / 100
    assert agree(X, X + noise[0], X + noise[1])
    assert not agree(X, X + 10 * noise[0], X + noise[1])
    assert not agree(X, X + noise[0], changed(X, 0, 1e6)), "one unstable element excuses no others"
    assert not agree(X, X + noise[0], X + noise[1], rtol=1e-3)


def test_coarsening_keeps_order_and_whole_numbers():
    values = np.sort(np.float32([*X, 0, 1, 2**24 - 1, np.finfo(np.float32).min, np.inf]))
    for up in (False, True):
        rounded = coarsened(values, up)
        assert (np.diff(rounded[1:-1]) >= 0).all() and (rounded != values).any()
        np.testing.assert_array_equal(coarsened(rounded, up), rounded)
        np.testing.assert_array_equal(
            rounded[values == np.floor(values)], values[values == np.floor(values)]
        )
        np.testing.assert_allclose(rounded, values, rtol=2e-6)


def test_two_callables():
    def reference(feeds):
        if len(feeds["x"]) < 2:
            raise ValueError("too short")
        return [np.tan(feeds["x"] * np.float32(1e4))]

    def reordered(feeds):
        return [np.tan(feeds["x"] * np.float32(100) * np.float32(100))]

    inputs = [{"x": X}, {"x": X[:1]}]
    assert str(verify(reference, reference, inputs)).startswith(
        "verified on 1 input set (1 skipped)"
    )
    chaotic = verify(reference, reordered, inputs)
    assert chaotic.inconclusive and not chaotic.mismatch and not chaotic
    assert not verify(reference, lambda feeds: [np.tan(feeds["x"])], inputs)
    assert "fails to run: KeyError" in str(verify(reference, lambda feeds: feeds["y"], inputs))
    assert not verify(reference, reference, inputs[1:])
