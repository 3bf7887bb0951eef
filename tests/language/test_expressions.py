import random

import numpy as np
import pytest
from language.scripts_kit import assert_same, check, f32, i64, model_for, op_types, run, run_cell

from onnxsmith import script, traced

X = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
TABLE = f32(10, 20, 30)


def compiled(body, parameters="x"):
    text = f"def f({parameters}):\n" + "".join(f"    {line}\n" for line in body.split("; "))
    return run_cell(text, f"<{body}>", {"np": np, "TABLE": TABLE, "__name__": "cell"})["f"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
@pytest.mark.parametrize(
    "expression",
    [
        "x // y",
        "x % y",
        "7 // y",
        "-7 % y",
        "x == y",
        "x != 2",
        "2 ** abs(y)",
        "+x - 1",
        "(x > 0) ^ (y > 0)",
    ],
)
@pytest.mark.parametrize("decorator", [script, traced])
def test_operators_are_numpys(decorator, expression, dtype):
    arrays = np.array([7, -7, 2, -2, 0], dtype), np.array([2, 2, 2, -3, -3], dtype)
    check(decorator(compiled(f"return {expression}", "x, y")), arrays)


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
def test_floor_division_at_the_ends_of_the_integers(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([[low], [low + 1], [-1], [0], [1], [high]], dtype)
    y = np.array([low, -3, 1, 3, high], dtype)
    check(script(compiled("return x // y, x // 3, x // 4, x // -3", "x, y")), (x, y))


def test_integer_operators():
    function = compiled("return x & 6, x | 1, ~x, x << 2, x >> 1")
    check(script(function), (i64([5, -5, 0]),))


def test_logic_is_elementwise_on_vectors():
    function = script(compiled("return 0 < x < 3, x < 0 or not x, x and x - 1"))
    check(
        function,
        (f32(-1, 0, 1, 2, 3),),
        want=lambda x: ((x > 0) & (x < 3), x <= 0, x * (x - 1) != 0),
    )


def test_literals_follow_the_tensor():
    check(script(compiled("return 2 ** x / np.sqrt(2)")), (f32(0.5, 3),))
    x = np.array([1.0])
    assert run(model_for(script(compiled("return x * 0.1")), x), x)[0] == 0.1


@pytest.mark.parametrize(
    "key",
    [
        *("1", "-1, 0", "..., 1", "None, :, -2:", ":, None, ..., ::-1", "0, ..., 1:3, None"),
        *(
            "i",
            "i:, i",
            "::i, :-i",
            "::-i",
            ":, -9::-1",
            ":, i - 9::-i",
            "v",
            ":, v",
            "v, v",
            ":, v, v",
        ),
        *("v, :, v", "0, :, v", ":, 0, v", "[1, 0]", "[i, 0], 1", "x > 5", "x[:, 0, 0] > 5, 1:"),
        ":, x[0] % 2 == 0",
        "v[:, None], v",
    ],
)
def test_indexing_and_item_assignment_are_numpys(key):
    arrays = X, i64(1), i64([1, 0, -1])[:2]
    check(script(compiled(f"return x[{key}]", "x, i, v")), arrays)
    check(
        script(compiled(f"x[{key}] = x[{key}] * 2 + 1; x[{key}] -= 3; return x", "x, i, v")), arrays
    )
    check(script(compiled(f"x[{key}] = -1; return x", "x, i, v")), arrays)


def test_random_slices():
    draw = random.Random(0).choice
    bounds = ["", "", *map(str, range(-6, 7))]
    keys = [
        ", ".join(f"{draw(bounds)}:{draw(bounds)}:{draw(['', -1, 2, -3])}" for _ in range(3))
        for _ in range(200)
    ]
    check(script(compiled(f"return {', '.join(f'x[{key}]' for key in keys)}")), (X,))


def test_basic_indexing_takes_few_nodes():
    assert op_types(model_for(script(compiled("return x[1:, ::2, 0]")), X)) == ["Slice", "Gather"]


def test_item_assignment_forms():
    check(script(compiled("x[0][1] = 5; x[1, 0, 0], y = x[0, 0, 1], 2; return x * y")), (X,))
    check(
        script(compiled("y = np.zeros(2, np.float32); y[1] = x[0]; y += x[1]; return y")),
        (f32(3, 4),),
    )
    check(traced(compiled("x[1:] = 0; return x")), (X,))


def test_item_assignment_leaves_the_callers_array_alone():
    x = X.copy()
    script(compiled("x[0] = 0; x += 1; return x"))(x)
    assert_same(x, X)


def test_tensors_index_arrays_and_lists():
    function = compiled("return TABLE[i] * [1, 2, 3][i] + [x, -x, x][i]", "x, i")
    check(script(function), (f32(1, 2), i64(1)), (f32(1, 2), i64(2)))


def test_sizes_act_as_python_ints():
    function = compiled(
        "n, m, _ = x.shape; return x / n + (1 if m == 3 else 2) + len(x) / 4 + x.ndim"
    )
    check(script(function), (X,), (X[:1, :2],))
