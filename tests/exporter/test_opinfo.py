"""PyTorch's own database of operators and sample calls, exported and compared with eager PyTorch.

An operator may be refused only as known_limits.toml says, and is never wrong. A seeded share runs
by default, and everything with --all-operators.
"""

import random
import re
import runpy
import tomllib
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from export_kit import check_export, tensors_in
from portable_types import unportable_types
from torch.utils._pytree import tree_map_only

from onnxsmith.diagnostics import OnnxsmithError

with torch.backends.__allow_nonbracketed_mutation():  # the import freezes torch's flags for good
    from torch.testing._internal import common_methods_invocations as database

LIMITS = tomllib.loads(Path(__file__).with_name("known_limits.toml").read_text(encoding="utf-8"))
OPERATORS = {info.full_name: info for info in database.op_db}
SAMPLES = 3
# Only the shapes and types of these are defined, as of those that draw random numbers.
UNINITIALIZED = re.compile(r"(new_)?empty.*|resize_.*")
UP_TO_SIGN = {"svd", "linalg.svd", "linalg.eigh"}
# These are defined on float64, whatever they are given.
IN_FLOAT64 = {"hash_tensor", "float_power"}

pytestmark = pytest.mark.filterwarnings("ignore")


class Mode(NamedTuple):
    share: int  # how many operators a default run takes
    dtype: torch.dtype = torch.float32
    opset: int = 20


MODES = {
    "float32": Mode(100),
    "float64": Mode(40, torch.float64),
    "int64": Mode(40, torch.int64),
    "dynamic": Mode(50),
    **{f"opset{opset}": Mode(20, opset=opset) for opset in (13, 17, 23, 28, 11)},
}


def pytest_generate_tests(metafunc):
    if "mode" not in metafunc.fixturenames:
        return
    option, cases = metafunc.config.getoption, []
    chance = random.Random(option("--operator-seed"))
    for mode, (share, dtype, _) in MODES.items():
        names = [name for name, info in OPERATORS.items() if info.supports_dtype(dtype, "cpu")]
        chosen = names if option("--all-operators") else chance.sample(names, share)
        cases += [(mode, name) for name in chosen]
    metafunc.parametrize(("mode", "name"), cases)


class Sample:
    """A sample call, as a function of the tensors in it."""

    def __init__(self, info, sample):
        self.info, self.arguments = info, ([sample.input, *sample.args], sample.kwargs)
        found = []
        self.form = repr(tree_map_only(torch.Tensor, found.append, self.arguments))
        self.tensors = tuple(found)
        self.form += repr([(list(x.shape), x.dtype) for x in found if not x.is_nested])

    def run(self, *tensors):
        given = iter(tensors)
        args, kwargs = tree_map_only(torch.Tensor, lambda _: next(given), self.arguments)
        result = self.info.op(*args, **kwargs)
        return torch.zeros_like(result) if UNINITIALIZED.fullmatch(self.info.name) else result

    def runs_eagerly(self, tensors):
        """Whether torch takes these tensors, and gives tensors that a file could hold."""
        try:
            results = tensors_in(self.run(*(x.clone() for x in tensors)))
        except Exception:
            return False
        return bool(results) and all(x.layout == torch.strided for x in (*tensors, *results))


def samples_of(info, dtype, seed):
    torch.manual_seed(seed)
    random.seed(0)  # which chooses shapes and options, while torch's generator fills the tensors
    return [Sample(info, each) for each in info.sample_inputs("cpu", dtype, set_seed=False)]


def long_axes(x):
    """Axes of one size share a name, as samples need them equal."""
    return {axis: f"size{size}" for axis, size in enumerate(x.shape) if size >= 3}


def shortened(x):
    for axis in long_axes(x):
        x = x.narrow(axis, 0, x.shape[axis] - 1)
    return x


def checker(sample, twin, mode):
    """A function of the opset that exports on one sample and runs on both, if they can be run."""
    state = torch.get_rng_state()
    if not sample.runs_eagerly(sample.tensors):
        return None
    is_defined = torch.equal(state, torch.get_rng_state()) and sample.info.name not in UP_TO_SIGN
    is_double = mode == "float64" and all(x.dtype != torch.float32 for x in sample.tensors)
    rtol, atol = (1e-9, 1e-10) if is_double else (1e-3, 1e-4)
    options = {"rtol": rtol, "atol": atol if is_defined else torch.inf}
    other = (twin if twin.form == sample.form else sample).tensors
    if mode == "dynamic":
        options["dynamic_shapes"] = (axes := tuple(map(long_axes, sample.tensors)),)
        other = tuple(map(shortened, other))
        if not any(axes):
            return None
    if not sample.runs_eagerly(other):
        return None

    def check(opset):
        calls = (tuple(x.clone() for x in tensors) for tensors in (sample.tensors, other))
        program = check_export(sample.run, *calls, opset_version=opset, **options)
        assert program.model.opset_imports[""] == opset
        if MODES[mode].dtype == torch.float32 and sample.info.name not in IN_FLOAT64:
            assert not unportable_types(program)

    return check


def is_refused_as(refusal, limit):
    return limit is not None and refusal.code == limit["code"]


def check_sample(sample, twin, mode):
    """False if there is nothing to compare."""
    if (check := checker(sample, twin, mode)) is None:
        return False
    name, opset = sample.info.full_name, MODES[mode].opset
    try:
        check(opset)
    except OnnxsmithError as refusal:  # not a file that fails to load or to run
        if refusal.code.startswith("opset-too-"):  # the opset that it names must do
            named = int(re.search(r"fix: .*opset (\d+)", str(refusal))[1])
            lowest, highest = LIMITS["lowest_opset"], LIMITS["highest_opset"]
            assert opset < named <= lowest.get(name, 13) or opset > named == highest.get(name)
            check(named)
        elif not any(
            is_refused_as(refusal, LIMITS.get(key, {}).get(name)) for key in ("float32", mode)
        ):
            raise
    return True


def test_operator(mode, name, monkeypatch, pytestconfig):
    # The database reseeds around random operators, which would hide that they are random.
    monkeypatch.setattr(database, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k))
    seed, left = pytestconfig.getoption("--operator-seed"), SAMPLES
    draws = (samples_of(OPERATORS[name], MODES[mode].dtype, 2 * seed + i) for i in range(2))
    pairs = list(zip(*draws))
    for sample, twin in random.Random(seed).sample(pairs, len(pairs)):
        try:
            left -= check_sample(sample, twin, mode)
        except Exception as error:
            error.add_note(f"called with {sample.form}")
            raise
        if not left:
            break
    if left == SAMPLES:
        pytest.skip("no sample takes and gives dense tensors that fit this mode")


@pytest.mark.parametrize(("table", "name"), [(key, name) for key in LIMITS for name in LIMITS[key]])
def test_a_known_limit_still_holds(table, name, monkeypatch):
    monkeypatch.setattr(database, "wrapper_set_seed", lambda op, *a, **k: op(*a, **k))
    limit, opset = LIMITS[table][name], 20
    if table == "lowest_opset":
        limit, opset = {"code": "opset-too-low"}, limit - 1
    elif table == "highest_opset":
        limit, opset = {"code": "opset-too-high"}, limit + 1
    modes = [table] if table in MODES else ["float32", "int64", "dynamic"]
    for mode in modes:
        for sample in samples_of(OPERATORS[name], MODES[mode].dtype, 0):
            try:
                if check := checker(sample, sample, mode):
                    check(opset)
            except OnnxsmithError as refusal:
                if is_refused_as(refusal, limit):
                    return
    pytest.fail("no sample is refused with this code any more, so update known_limits.toml")


def test_the_limits_name_real_operators():
    assert [name for table in LIMITS.values() for name in table if name not in OPERATORS] == []


def test_the_coverage_page_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "make_coverage.py"))
    written = script["PAGE"].read_text(encoding="utf-8")
    assert written == script["page"](), "run python scripts/make_coverage.py"
