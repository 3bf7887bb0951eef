import itertools

import numpy as np
import pytest
from language.scripts_kit import assert_same, check, f32, i64, model_for, op_types, run

from onnxsmith import FLOAT, ScriptError, script
from onnxsmith import opset18 as op

VECTORS = [(f32(1, 2, 3),), (f32(-1, 5, 0),), (f32(40, -2, -3),), (f32(0, 0, 0),)]
COUNTED = [(x, i64(n)) for (x,) in VECTORS for n in (0, 1, 5)]


def test_if_on_tensors_becomes_if_and_on_python_values_runs_now():
    mode = "double"

    @script
    def f(x):
        if mode == "double":
            x = x * 2
        if x[0] > 0:
            y = x + 1
        elif x[0] == 0:
            y = x - 7
        else:
            y = -x
        return y

    assert op_types(check(f, *VECTORS)).count("If") == 2


def test_an_early_return_is_one_if():
    @script
    def f(x):
        if x[0] < 0:
            return -x, x[1]
        y = x * 3
        return y, y[0]

    assert op_types(check(f, *VECTORS)).count("If") == 1


def test_jumps_in_nested_loops():
    @script
    def f(x, n):
        total = 0
        for i in range(n):
            if i % 2 == 1:
                continue
            for j in range(1, n + 2, 2):
                if x[0] * j > 100:
                    return total - x[0]
                if j > i:
                    break
                total += x[1] * j
            else:
                total = total + 1000
        return total + x[2]

    check(f, *COUNTED)


def test_while_true_defines_variables_before_its_break():
    @script
    def f(x):
        while True:
            x = x + 3
            if x[0] < 5:
                continue
            last = x * 2
            if last[0] > 30:
                break
        return last

    check(f, *VECTORS)


def test_while_true_may_end_only_by_return():
    @script
    def f(x):
        while True:
            if x[0] > 10:
                return x
            x = x + 4

    check(f, *VECTORS)


def test_and_skips_its_right_side():
    @script
    def first_negative(x):
        i = 0
        while i < len(x) and x[i] >= 0:
            i += 1
        return i

    check(first_negative, *VECTORS)


@pytest.mark.parametrize("step", [1, 3, -1, -2])
def test_range_with_start_and_step(step):
    @script
    def f(x, start, stop, by):
        for i in range(start, stop, step):
            x = x * 2 + i
        for i in range(stop, start, -by):
            x = x * 2 - i
        return x

    bounds = itertools.product((-3, 0, 4), repeat=2)
    check(f, *[(f32(1, 2), i64(a), i64(b), i64(step)) for a, b in bounds])


def test_python_loops_unroll_and_can_be_left_by_tensors():
    weights = [f32(1, 2, 3), f32(2, 0, 1), f32(3, 3, 3)]

    @script
    def f(x):
        for k, w in enumerate(weights):
            x = x * w + k
            if x[0] > 2:
                break
        return sum([x * c for c in (1, 2)])

    assert "Loop" not in op_types(check(f, *VECTORS))


def test_a_long_range_with_a_break_becomes_a_loop():
    @script
    def f(x):
        for i in range(10**9):
            if x[0] > 50:
                break
            x = x + i
        return x

    assert "Loop" in op_types(check(f, *VECTORS))


def test_carried_values_may_grow_and_be_containers():
    @script
    def f(x, n):
        state = {"all": x, "pair": (x[0], 1)}
        for _ in range(n):
            a, b = state["pair"]
            state = {"all": op.Concat(state["all"], x, axis=0), "pair": (a + b, b * 2)}
        return state["all"], state["all"].shape[0], state["pair"][0]

    check(f, *COUNTED, want=lambda x, n: (np.tile(x, n + 1), 3 * n + 3, x[0] + 2**n - 1))


def test_looping_over_a_tensor_and_collecting_a_sequence():
    @script
    def f(x):
        rows = op.SequenceEmpty()
        for row in x:
            rows = op.SequenceInsert(rows, row * 2)
        return op.ConcatFromSequence(rows, axis=0, new_axis=1)

    check(f, (np.eye(3, dtype=np.float32),), want=lambda x: x * 2)


def test_helpers_and_nested_functions_have_control_flow_too():
    def clipped(x):
        return x if x[0] != 0 else x + 9

    @script
    def f(x, n):
        calls = 0

        def count():
            nonlocal calls
            calls += 1

        for _ in range(n):
            x = clipped(x)
            count()
        return x + calls

    check(f, *COUNTED)


def test_jumps_inside_try_and_with():
    @script
    def f(x):
        try:
            with np.errstate(all="ignore"):
                if x[0] > 0:
                    return x
        except KeyError:
            pass
        else:
            x = x * 2
        return x - 1

    check(f, *VECTORS)


def test_a_long_elif_chain(tmp_path):
    from language.scripts_kit import run_cell

    arms = "".join(f"    elif k == {i}:\n        y = {i * i}\n" for i in range(1, 25))
    text = (
        f"def f(k):\n    if k == 0:\n        y = -1\n{arms}    else:\n        y = 0\n    return y"
    )
    check(script(run_cell(text, "<elif>")["f"]), (i64(0),), (i64(24),), (i64(99),))


def test_untyped_functions_keep_their_control_flow():
    @script
    def find(x, limit: float = 4.0, steps: int = 5):
        total = 0.0
        for _ in range(steps):
            total = total + x
            if op.ReduceSum(total, keepdims=0) > limit:
                return -total
        return total

    @script
    def f(x: FLOAT["n"]):
        return find(x, 6.0, steps=3)

    model = f.to_model_proto()
    assert [node.op_type for node in model.graph.node] == ["find"]
    assert_same(run(model, f32(1, 1)), f32(3, 3))
    assert_same(run(model, f32(2, 2)), f32(-4, -4))


def test_numbers_that_depend_on_tensors_keep_their_precision():
    @script
    def f(x):
        scale = 0.1 if x[0] > 0 else 0.7
        return x * scale

    x = np.array([3.0])
    assert run(model_for(f, x), x)[0] == x * 0.1 == f(x)


def test_a_loop_index_acts_as_a_python_int():
    @script
    def f(x, n):
        for i in range(n):
            x = x + 2**-i + i / 2 + len(x[:i])
            n = n + 2**i
        return x, n

    check(f, *COUNTED)


def test_a_number_on_one_path_and_a_tensor_on_another_computes_alike():
    @script
    def halve(k):
        return k / 2

    @script
    def mixed(n):
        k = n if n > 0 else 7
        return k // 2, k**2, int(k) / 2, op.CastLike(k, n) / 2, k / (n + 2), op.Div(k, 2)

    model = model_for(mixed, i64(0))
    for n, want in ((0, [3, 49, 3.5, 3, 3, 3]), (5, [2, 25, 2.5, 2, 0, 2])):
        assert_same(mixed(i64(n)), want)
        assert_same(run(model, i64(n)), want)

    @script
    def passes_it_on(n):
        return halve(n if n > 0 else 7)

    with pytest.raises(ScriptError, match="Python number on one path"):
        model_for(passes_it_on, i64(0))
