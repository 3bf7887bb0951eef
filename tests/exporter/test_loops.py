"""Python loops over dynamic sizes and data become Loop, and branches join at their statement."""

import itertools
import runpy
import threading

import pytest
import torch
import torch.nn.functional as F
from export_kit import check_export, module, op_types
from torch import nn, randn

import onnxsmith
from onnxsmith import ops
from onnxsmith.diagnostics import ExportError, VerificationError
from onnxsmith.ops import op

N = {"dynamic_shapes": ({0: "n"},)}
CALLS = 0


def rows(*counts):
    generator = torch.Generator().manual_seed(0)
    return [(torch.randn(count, 3, generator=generator),) for count in counts]


def running_sum(x):
    total, sums = x.new_zeros(3), []
    for row in x:
        total = total + row
        sums.append(total)
    return torch.stack(sums, 1)


def none_at_first(x):
    state = None
    for row in x:
        state = row if state is None else state * 0.5 + row
    return state


def set_on_some_trips(x):
    best = None
    for row in x:
        if row[0] > 0:
            best = row
    return x.sum(0) if best is None else best


def zero_at_first(x):
    total = 0
    for row in x:
        if row[0] > 0:
            total = total + row.sum()
    return x + total


def nested_state(x):
    state = {"pair": (x[0], x[:1]), "count": 0}
    for row in x[1:]:
        last, seen = state["pair"]
        state = {"pair": (last * row, torch.cat([seen, row[None]])), "count": state["count"] + 2}
    return state["pair"][0] * state["count"], state["pair"][1]


def reads_its_own_list(x):
    found = [x[0]]
    for index in range(1, len(x)):
        found.append(found[-1] + found[index // 2] * x[index])
    return torch.stack(found[::-1]), found[0] * len(found)


def a_list_of_pairs(x):
    pairs = [(index, row * 2) for index, row in enumerate(x) if row[0] > -0.5]
    return sum((row * index for index, row in pairs), x[0])


def a_growing_tuple(x):
    found = ()
    for row in x:
        found += (row.exp(),)
    return torch.cat(found)


def a_stack_that_is_popped(x):
    waiting, total = [], x[0]
    for row in x:
        waiting.append(row)
    while waiting:
        total = total * 0.5 + waiting.pop()
    return total


def a_list_of_the_caller(x):
    def fill(found):
        for row in x:
            found.append(row + 1)

    fill(mine := [])
    return torch.vstack(mine)


def numbers_to_a_tensor(x):
    return torch.tensor([row.sum().item() for row in x]), torch.tensor([*range(3)])


def two_clauses(x):
    return torch.stack([a * b for a in x for b in x[:3] if b[0] > -9])


def reductions(x):
    largest = max(row.sum() for row in x)
    return x * largest if any(row[0] > 1 for row in x) else -x


def split_by_data(x):
    lengths = torch.ones(len(x), dtype=torch.long) * 3
    return torch.stack([part.sum() for part in x.flatten().split(lengths.tolist())])


def many_chunks(x):
    return torch.cat([part.softmax(0) for part in x.chunk(6)])


def returns_from_a_nested_loop(x):
    for i in range(len(x)):
        for j in range(i):
            if x[i, 0] * x[j, 1] > 1:
                return x[i] + j
    return x[0]


def counts_without_an_end(x):
    for step in itertools.count():  # noqa: B007
        if (x := x / 2).abs().max() < 0.1:
            break
    return x * step


def reads_what_it_wrote(x):
    out = x.clone()
    for index in range(1, len(x)):
        out[index] += out[index - 1] * 0.5
    return out


def a_table_of_numbers(x):
    scales = [0.5, 2.0, 3.0]
    return torch.stack([row * scales[index % 3] for index, row in enumerate(x)])


def sets_a_global(x):
    global CALLS
    CALLS = 0
    for _ in x:
        CALLS += 2
    return x * CALLS


def chunks(x):
    for start in range(0, len(x), 2):
        yield x[start : start + 2]


def over_a_generator(x):
    total = x[0]
    for part in chunks(x):
        total = total + part.prod(0)
    return total, torch.cat(list(chunks(x * 2)))


@pytest.mark.parametrize(
    "forward",
    [
        running_sum,
        none_at_first,
        set_on_some_trips,
        zero_at_first,
        nested_state,
        reads_its_own_list,
        a_list_of_pairs,
        a_growing_tuple,
        a_stack_that_is_popped,
        a_list_of_the_caller,
        numbers_to_a_tensor,
        two_clauses,
        reductions,
        split_by_data,
        many_chunks,
        returns_from_a_nested_loop,
        counts_without_an_end,
        reads_what_it_wrote,
        a_table_of_numbers,
        sets_a_global,
        over_a_generator,
    ],
)
def test_a_loop_is_a_loop(forward):
    code = forward.__code__
    assert "Loop" in op_types(check_export(forward, *rows(3, 1, 2, 7, 12), **N))
    assert forward.__code__ is code


def test_a_list_that_only_grows_is_stacked_by_the_loop():
    kinds = op_types(check_export(running_sum, *rows(3, 1), **N))
    assert not any("Sequence" in kind for kind in kinds)


def test_what_may_fail_stays_in_a_loop_that_makes_no_trip():
    def forward(x):
        total = x.new_zeros(3)
        for row in x:
            total = total + row * x[0] * x.max()
        return total

    check_export(forward, *rows(3, 0, 1), **N)


def test_a_draw_from_before_the_loop_is_made_once():
    def forward(x):
        noise, found = torch.randn(3), []
        for row in x:
            found.append(noise if row[0] < 99 else row)
        return torch.stack(found)

    (result,) = onnxsmith.export(forward, *rows(3), **N, verify=False)(*rows(5)[0])
    assert (result == result[0]).all()


def test_a_long_static_loop_with_an_early_exit_does_not_grow():
    def program(limit):
        def forward(x):
            for _ in range(limit):
                x = x * 1.5
                if x.abs().sum() > 50:
                    break
            return x

        return op_types(check_export(forward, *rows(3), (torch.zeros(3, 3),)))

    assert program(20) == program(2000)


def test_layers_with_an_early_exit_are_unrolled():
    def forward(self, x):
        for index in range(8):
            x = self.layers[index](x) * 2
            if x.sum() > 1:
                break
        return x

    model = module(forward, layers=nn.ModuleList(nn.Linear(3, 3) for _ in range(8)))
    kinds = op_types(check_export(model, *[(randn(2, 3),) for _ in range(6)]))
    assert "Loop" not in kinds and kinds.count("If") <= 8


def routed_by_name(self, x):
    result, choices = torch.zeros_like(x), x.argmax(1)
    for expert in choices.unique():
        (chosen,) = torch.where(choices == expert)
        result.index_add_(0, chosen, self.experts[f"expert_{expert}"](x[chosen]))
    return result


def experts(*numbers):
    return nn.ModuleDict({f"expert_{number}": nn.Linear(3, 3) for number in numbers})


def test_a_number_from_the_data_names_a_module():
    model = module(routed_by_name, experts=experts(2, 0, 1, "01", "shared"))
    check_export(model, *rows(2, 1, 9, 40), **N)


def test_a_size_names_an_entry():
    def forward(x):
        scales = {"rows_2": 5, "rows_3": -1, "rows_40": 2}
        return x * scales[f"rows_{x.shape[0]}"]

    program = check_export(forward, *rows(3, 2, 40), **N)
    with pytest.raises(Exception, match="input check"):
        ops.Session(program.model_proto.SerializeToString()).run(program.feeds(rows(4)[0]))


def test_a_name_that_is_no_key_fails_as_in_python():
    model = module(routed_by_name, experts=experts(0, 2))
    program = check_export(model, (torch.eye(3)[[0, 2]],), (torch.eye(3)[[2, 2, 2]],), **N)
    with pytest.raises(Exception, match="input check"):
        ops.Session(program.model_proto.SerializeToString()).run(program.feeds([torch.eye(3)]))


def test_super_and_private_names():
    class Child(nn.Linear):
        __scale = 2

        def forward(self, x):
            total = x.new_zeros(3)
            for row in x:
                total = total + super().forward(row) * self.__scale
            return total

    check_export(Child(3, 3), *rows(3, 0, 5), **N)


def test_another_thread_runs_the_rewritten_code_as_python():
    found = []

    def elsewhere():
        found.append(returns_from_a_nested_loop(torch.full((3, 3), 2.0)).tolist())

    def forward(x):
        result = returns_from_a_nested_loop(x)
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
        assert found.pop() == [2.0] * 3
        return result

    check_export(forward, *rows(3, 5), **N)


def test_an_edited_file_is_not_taken_for_the_code(tmp_path):
    text = "def forward(x):\n    return sum((row * 2 for row in x), x[0])\n"
    (path := tmp_path / "model.py").write_text(text)
    forward = runpy.run_path(str(path))["forward"]
    path.write_text(text.replace("2", "30"))
    with pytest.raises(ExportError, match="frozen-size"):
        onnxsmith.export(forward, *rows(3), **N, verify=False)


def a_string(x):
    text = ""
    for _ in x:
        text += "a"
    return x * len(text)


def a_set(x):
    seen = set()
    for _ in x:
        seen.add(len(seen))
    return x * len(seen)


def mixed_items(x):
    found = []
    for row in x:
        found += [row, row.sum()]
    return found[-1]


@pytest.mark.parametrize(
    ("forward", "name"), [(a_string, "text"), (a_set, "seen"), (mixed_items, "found")]
)
def test_what_cannot_be_carried_is_refused_by_name(forward, name):
    with pytest.raises(ExportError, match=f"loop-state.*{name}") as caught:
        onnxsmith.export(forward, *rows(3), **N, verify=False)
    assert " in x:" in caught.value.diagnostics[0].location.source()


def one_tensor_many_times(x):
    state, found = x[0].clone(), []
    for row in x:
        state += row
        found.append(state)
    return torch.stack(found)


def a_write_through_the_start(x):
    first = state = x[0].clone()
    for row in x:
        state += first + row
        state = state * 2
    return state, first


def a_view_of_what_is_written(x):
    out = x.clone()
    previous = out[0]
    for index in range(len(x)):
        out *= 2
        out[index] += previous
        previous = out[index]
    return out


def a_list_with_two_names(x):
    found = other = [x[0]]
    found += [row for row in x]  # noqa: C416
    return torch.stack(other)


def a_write_between_yields(x):
    def doubled():
        for row in x:
            yield row * 2

    total, x = x[0] * 0, x.clone()
    for row in doubled():
        x += 1
        total = total + row
    return total


def a_caught_raise(x):
    try:
        if x.sum() > 0:
            raise ValueError
        x = x + 1
    except ValueError:
        x = x - 1
    for _ in range(len(x)):
        x = x * 2
    return x


def functions_by_side(x):
    for _ in x:
        activation = torch.relu if x.sum() > 0 else torch.tanh
        x = activation(x) - 0.3
    return x


@pytest.mark.parametrize(
    "forward",
    [
        one_tensor_many_times,
        a_write_through_the_start,
        a_view_of_what_is_written,
        a_list_with_two_names,
        a_write_between_yields,
        a_caught_raise,
        functions_by_side,
    ],
)
def test_shared_objects_are_right_or_refused(forward):
    try:
        check_export(forward, *rows(3, 1, 2, 4, 5, 7), **N)
    except ExportError as error:
        assert error.code in ("loop-state", "unsupported-write", "frozen-size")


def test_independent_branches_cost_one_if_each():
    def forward(x):
        for limit in range(30):
            x = x.roll(1)
            if x[0, 0] > limit / 30:
                x = x.cos() * 2
        return x

    assert op_types(check_export(forward, *rows(3, 3, 3))).count("If") == 30


def test_code_between_two_branches_is_in_the_file_once():
    def forward(x):
        resized = len(x) % 2 == 1
        if resized:
            x = F.interpolate(x.T[None], size=len(x) + 1)[0].T
        x = x.erf()
        if resized:
            x = x[1:].sin()
        return x

    assert op_types(check_export(forward, *rows(3, 4, 7), **N)).count("Erf") == 1


def test_a_list_that_many_branches_add_to():
    def forward(x):
        kept = [x[0]]
        for row in x:
            if row[0] > 0:
                kept.append(row)
        return torch.stack(kept)

    check_export(forward, *rows(20, 20))


def test_verification_tries_no_trip_one_and_many():
    def forward(x):
        total = x.new_zeros(3)
        for index in range(4, len(x)):
            total = total + x[index]
        return total

    trials = onnxsmith.export(forward, *rows(9), **N).verification.trials
    assert {"n=1", "n=5"} <= {trial.label for trial in trials}


def test_verification_makes_up_no_input_on_which_a_loop_never_ends():
    def forward(x):
        while x.sum() < 100:
            x = x * 2
        return x

    assert onnxsmith.export(forward, (torch.ones(3),), **N).verification.compared


@pytest.mark.parametrize("keep", [lambda row: row, lambda row: row[row > -9]])
def test_the_operator_inside_the_body_is_blamed(keep, tmp_path):
    def forward(x):
        return torch.cat([keep((row + 1).sin() * 2) for row in x])

    wrong = {torch.ops.aten.sin.default: lambda x: op.Cos(x)}
    with pytest.raises(VerificationError, match=r"on trip 0 of a loop.*aten.sin"):
        onnxsmith.export(
            forward, *rows(3), **N, custom_translation_table=wrong, artifacts_dir=tmp_path
        )


def test_a_loop_beside_asserts_that_pytest_has_rewritten():
    def forward(x):
        assert x.ndim == 2 and len(x) < 100, "a short table"
        total = x.new_zeros(3)
        for row in x:
            assert row.shape == (3,)
            if total.sum() > 0:
                total = total / 2
                assert total.ndim == 1
            total = total + row
        assert total.dtype == x.dtype
        return total

    others = [(torch.randn(rows, 3),) for rows in (1, 9)]
    check_export(forward, (torch.randn(4, 3),), *others, dynamic_shapes=({0: "n"},))
