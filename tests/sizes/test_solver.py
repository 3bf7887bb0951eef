"""The dim algebra and the solver, against brute force and against Z3 on the same expressions."""

import itertools
import math
import operator
import random

import pytest
import z3

from onnxsmith.ir import dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import evaluation, scalars, smt, solver
from onnxsmith.sizes.answers import Outcome
from onnxsmith.sizes.formulas import Formulas, formula
from onnxsmith.sizes.numbering import Numbering
from onnxsmith.sizes.printing import format_scalar


class Rejected(Exception):
    """PyTorch would not get this far."""


def broadcast(a, b):
    if a != b and 1 not in (a, b):
        raise Rejected
    return b if a == 1 else a


def z3_floordiv(a, b):
    return z3.If(b > 0, a / b, -a / -b)


ON_INTS = {"min": min, "max": max, "broadcast": broadcast, "//": operator.floordiv}
ON_DIMS = {"min": dims.minimum, "max": dims.maximum, "broadcast": dims.broadcast}
ON_DIMS["//"] = dims.floordiv
ON_Z3 = {
    "min": lambda a, b: z3.If(a < b, a, b),
    "max": lambda a, b: z3.If(a > b, a, b),
    "//": z3_floordiv,
    "number": z3.IntVal,
}


def random_tree(rng, depth, linear=False):
    if depth == 0:
        return rng.choice(["a", "b", "a", "b", rng.randint(-4, 9)])
    left = random_tree(rng, depth - 1, linear)
    right = random_tree(rng, rng.randrange(depth), linear)
    name = rng.choice(["+", "-", "*", "//", "%", "min", "max", "broadcast"][: 7 if linear else 8])
    if name in ("*", "//", "%") and (linear or rng.random() < 0.6):
        right = rng.choice([-3, 2, 3, 4, 8])
    if name == "broadcast":
        left, right = ("max", left, 0), ("max", right, 0)
    return name, left, right


def compute(tree, functions, **sizes):
    if not isinstance(tree, tuple):
        return sizes[tree] if tree in sizes else functions.get("number", int)(tree)
    name, (a, b) = tree[0], (compute(part, functions, **sizes) for part in tree[1:])
    if name == "%":
        return a - functions["//"](a, b) * b
    plain = {"+": operator.add, "-": operator.sub, "*": operator.mul}
    return (plain.get(name) or functions[name])(a, b)


def random_symbols(rng):
    return [Symbol(name, low := rng.choice([0, 0, 1, 3, -5]), low + 11) for name in "ab"]


def accepted_cases(trees, a, b):
    """Each pair of sizes at which Python computes the trees, with their values."""
    for x, y in itertools.product(range(a.low, a.high + 1), range(b.low, b.high + 1)):
        try:
            yield {a: x, b: y}, [compute(tree, ON_INTS, a=x, b=y) for tree in trees]
        except (Rejected, ZeroDivisionError):
            continue


def test_the_algebra_agrees_with_brute_force():
    rng = random.Random(0)
    for _ in range(250):
        (a, b), tree = random_symbols(rng), random_tree(rng, rng.randint(1, 4))
        if cases := list(accepted_cases([tree], a, b)):
            dim = compute(tree, ON_DIMS, a=a.dim, b=b.dim)
            low, high = dims.bounds(dim)
            tests = {operator.eq: scalars.is_zero(dim), operator.ge: scalars.is_nonnegative(dim)}
            texts = {test: compile(format_scalar(t), "", "eval") for test, t in tests.items()}
            for sizes, (value,) in cases:
                at = evaluation.at(sizes)
                assert evaluation.size(dim, at) == value and low <= value <= high, (tree, sizes)
                names = {"a": sizes[a], "b": sizes[b], "broadcast": lambda *n: max(n) * all(n)}
                for test, truth in tests.items():
                    assert evaluation.holds(truth, at) == test(value, 0), (tree, sizes)
                    assert evaluation.size(scalars.as_dim(truth), at) == test(value, 0)
                    assert eval(texts[test], names) == test(value, 0), (tree, sizes)


def test_z3_finds_no_size_at_which_a_normal_form_differs():
    rng, symbols = random.Random(1), {"a": Symbol("a"), "b": Symbol("b", 2)}
    unknowns = {name: z3.Int(name) for name in symbols}

    def to_z3(dim):
        def atom(each):
            if isinstance(each, Symbol):
                return unknowns[each.name]
            first, *rest = map(to_z3, each.args)
            for other in rest:
                first = ON_Z3["//" if each.name == "floordiv" else each.name](first, other)
            return first

        terms = dim.terms if isinstance(dim, dims.SymbolicDim) else [((), dim)]
        return sum(math.prod(map(atom, atoms), start=z3.IntVal(n)) for atoms, n in terms)

    for _ in range(120):
        tree = random_tree(rng, rng.randint(2, 3), linear=True)
        dim = compute(tree, ON_DIMS, **{name: symbol.dim for name, symbol in symbols.items()})
        value, (low, high) = compute(tree, ON_Z3, **unknowns), dims.bounds(dim)
        faults = [to_z3(dim) != value]
        faults += [value < low] if math.isfinite(low) else []
        faults += [value > high] if math.isfinite(high) else []
        check = z3.SimpleSolver()
        check.add(unknowns["a"] >= 0, unknowns["b"] >= 2, z3.Or(faults))
        assert check.check() == z3.unsat, tree


@pytest.mark.parametrize("way", [solver.solve, lambda truths, hints: smt.decide(truths)])
def test_answers_agree_with_brute_force(way):
    rng, answers = random.Random(2), []
    while len(answers) < 150:
        (a, b), count = random_symbols(rng), rng.randint(1, 3)
        trees = [random_tree(rng, rng.randint(1, 3)) for _ in range(count)]
        tests = rng.choices([operator.eq, operator.ge, operator.lt, operator.ne], k=count)
        if not (cases := list(accepted_cases(trees, a, b))):
            continue
        truths = []
        for tree, test in zip(trees, tests):
            make = scalars.is_zero if test in (operator.eq, operator.ne) else scalars.is_nonnegative
            truth = make(compute(tree, ON_DIMS, a=a.dim, b=b.dim))
            truths.append(truth if test in (operator.eq, operator.ge) else scalars.negation(truth))
        if any(isinstance(truth, bool) for truth in truths):
            continue
        answers.append(answer := way(truths, {a: a.low, b: b.low}))
        if answer is Outcome.IMPOSSIBLE:
            assert not any(all(t(v, 0) for t, v in zip(tests, values)) for _, values in cases)
        elif answer is not Outcome.UNKNOWN:
            assert all(evaluation.holds(truth, evaluation.at(answer)) for truth in truths)
            assert all(symbol.low <= size <= symbol.high for symbol, size in answer.items())
    assert answers.count(Outcome.IMPOSSIBLE) > 10 and answers.count(Outcome.UNKNOWN) < 5


H, W = Symbol("h"), Symbol("w")
h, w, HINTS = H.dim, W.dim, {H: 5, W: 7}


def test_a_witness_that_no_sample_has():
    wanted = [scalars.is_zero(9 * w - 16 * h), scalars.is_zero(h % 1009 - 17)]
    witness = solver.solve(wanted, HINTS)
    assert 9 * witness[W] == 16 * witness[H] and witness[H] % 1009 == 17


def test_what_cannot_be_decided_is_unknown():
    cubes = scalars.is_zero(h**3 + w**3 - (z := Symbol("z", 1)).dim ** 3)
    positive = [scalars.is_nonnegative(size - 1) for size in (h, w)]
    assert solver.solve([cubes, *positive], HINTS | {z: 3}) is Outcome.UNKNOWN


def test_dims_that_agree_on_every_sample_are_not_thereby_equal():
    rare = scalars.as_dim(scalars.is_zero(h * 3 - w - 999_331))
    numbering = Numbering([], HINTS, lambda truth: solver.solve([truth], HINTS))
    assert numbering.dim(rare) == rare
    assert numbering.dim(h - h // 2) == numbering.dim((h + 1) // 2)


@pytest.mark.parametrize(
    ("build", "python"),
    [
        (lambda n: formula("mul", n, 0.02), lambda n: n * 0.02),
        (lambda n: formula("mul", n, 1 / 49), lambda n: n * (1 / 49)),
        (lambda n: formula("truediv", n, 7), lambda n: n / 7),
        (lambda n: formula("truediv", n, 4), lambda n: n / 4),
        (lambda n: formula("truediv", 300.1, n), lambda n: 300.1 / n),
        (lambda n: formula("sqrt", n), math.sqrt),
        (lambda n: formula("log10", n), math.log10),
        (lambda n: formula("truediv", formula("log", n), math.log(10)), lambda n: math.log(n, 10)),
        (lambda n: formula("sub", 20.5, formula("truediv", n, 2)), lambda n: 20.5 - n / 2),
    ],
)
def test_floats_compare_and_round_as_in_python(build, python):
    formulas = Formulas()
    rounders = {"floor": math.floor, "ceil": math.ceil, "round": round, "trunc": int}
    wholes = {name: formulas.whole(name, build(h)) for name in rounders}
    limits = list(itertools.product(["eq", "ge", "gt"], [1, 3, 1.3, 14.0]))
    truths = {(name, limit): formulas.compare(name, build(h), limit) for name, limit in limits}
    assert not any(formulas.compare("gt", build(h), 3) is side for side in (True, False))
    for n in range(1, 1100):
        at = evaluation.at({H: n})
        for name, rounder in rounders.items():
            assert evaluation.size(wholes[name], at) == rounder(python(n)), (name, n)
        for (name, limit), truth in truths.items():
            assert evaluation.holds(truth, at) == getattr(operator, name)(python(n), limit)


def test_a_computed_symbol_is_solved_for():
    gap = Formulas().whole("floor", formula("mul", h, 0.7)) - w
    fixed = [scalars.is_zero(h - 90), scalars.is_zero(gap)]
    assert smt.decide(fixed) == {H: 90, W: int(90 * 0.7)}
    assert smt.decide([*fixed, scalars.is_zero(w - 63)]) is Outcome.IMPOSSIBLE


@pytest.mark.parametrize(
    ("truth", "text"),
    [
        (scalars.is_zero(h % 8), "h % 8 == 0"),
        (scalars.negation(scalars.is_zero(-h % 8)), "h % 8 != 0"),
        (scalars.is_zero((h + 1) % 5 - 3), "h % 5 == 2"),
        (scalars.is_zero(h % w), "h % w == 0"),
        (scalars.is_nonnegative((h + 31) // 32 - 2), "h >= 33"),
        (scalars.is_nonnegative(2 - h % 8), "h % 8 < 3"),
        (scalars.disjunction(scalars.is_zero(h - w), scalars.is_zero(w - 1)), "w == h or w == 1"),
        (scalars.is_zero(2 * h - 1), "False"),
        (scalars.is_zero(Formulas().whole("floor", formula("mul", h, 0.7)) - w), None),
    ],
)
def test_conditions_read_as_people_write_them(truth, text):
    assert format_scalar(truth) == (text or "floor(h * 0.7) == w")
