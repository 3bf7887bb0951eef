"""Modes, state between calls, Python's random numbers, and what other threads see."""

import functools
import importlib.util
import itertools
import linecache
import random
import sys
import threading

import numpy as np
import pytest
import torch
from export_kit import check_export, module, op_types
from torch import nn, randn
from torch.onnx import TrainingMode

import onnxsmith
from onnxsmith.diagnostics import ExportError
from onnxsmith.exporter.capture import repetition

N = {"dynamic_shapes": ({0: "n"},)}
ROWS = [(randn(count, 2),) for count in (3, 2, 5, 12)]
(X,) = ROWS[0]


def noisy():
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.5))
    model[0].eval()
    return model


@pytest.mark.parametrize(
    "wrap", [lambda m: m, torch.jit.script, lambda m: m.forward, lambda m: lambda x: m(x)]
)
def test_eval_mode_is_the_default(wrap):
    model = noisy()
    program = onnxsmith.export(wrap(model), (X,), **N)
    assert [part.training for part in model.modules()] == [True, False, True, True]
    torch.testing.assert_close(program(X)[0], model.eval()(X))


def test_other_modes_and_failure():
    model = nn.Dropout(0.5).eval()
    assert len(op_types(onnxsmith.export(model, (X,), training=TrainingMode.PRESERVE))) == 1
    dropped = onnxsmith.export(model, (torch.ones(99),), training=TrainingMode.TRAINING)
    assert set(dropped(torch.ones(99))[0].tolist()) == {0, 2}
    assert not model.training
    with pytest.raises(ExportError):
        onnxsmith.export(model := noisy(), (randn(3, 5),))
    assert [part.training for part in model.modules()] == [True, False, True, True]


class Merging(nn.Linear):
    merged = False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -1 if mode else 1
            self.merged = not mode
        return super().train(mode)


def test_a_module_that_merges_its_weights_for_eval():
    model = nn.Sequential(Merging(2, 2))
    program = onnxsmith.export(model, (X,), optimize=False, verify=False)
    assert not model[0].merged
    got = program(X)[0]
    torch.testing.assert_close(got, model.eval()(X))


def recurrent(self, x):
    self.last = x if self.last is None else self.last + x
    return self.last


def first_call_only(self, x):
    if self.last is None:
        self.last = x.mean()
    return x - self.last


def warm_up(self, x):
    self.calls += 1
    return x * 2 if self.calls > 1000 else x


def history(self, x):
    self.seen.append(x)
    return torch.stack(self.seen).mean(0)


def in_place(self, x):
    return self.plain[0].add_(x.sum(0)) * 1


def stateful(forward):
    return module(forward, last=None, calls=0, seen=[], plain=[torch.zeros(2)], length=0)


@pytest.mark.parametrize("forward", [recurrent, first_call_only, warm_up, history, in_place])
def test_state_that_a_later_call_reads(forward):
    model = stateful(forward)
    with pytest.raises(ExportError, match="hidden-state") as caught:
        onnxsmith.export(model, (X,), **N, verify=False)
    assert (model.last, model.calls, model.seen, model.plain[0].sum()) == (None, 0, [], 0)
    if forward is not in_place:
        assert "self." in linecache.getline(__file__, caught.value.diagnostics[0].location.line)


def test_an_iterator_is_state():
    scales = itertools.count(1)
    with pytest.raises(ExportError, match="hidden-state"):
        onnxsmith.export(lambda x: x * next(scales), (X,), verify=False)


def test_a_write_to_a_literal_is_no_state(monkeypatch):
    def scaled(x):
        return x * torch.tensor(2.0).mul_(len(x))

    monkeypatch.delattr(repetition, "Repetition")  # which runs the model many times
    check_export(scaled, *ROWS, **N)


def lazy(self, x):
    if self.last is None:
        self.last = torch.arange(2.0)
    return x + self.last


def counting(self, x):
    self.calls += 1
    self.last = x.sin()
    self.seen.append(x.shape)
    return self.last + 1


def rotary(self, x):
    if len(x) > self.length or self.last is None:
        self.length, self.last = len(x), torch.arange(len(x)).cos()
    return x * self.last[: len(x), None]


@pytest.mark.parametrize("forward", [lazy, counting, rotary])
def test_state_that_changes_no_result(forward):
    check_export(stateful(forward), *ROWS, **N)


IMPORTED = random.random
OWN, NUMPY = random.Random(0), np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: random.random() < 0.001,
        lambda: random.choice([1, 2, 3]),
        lambda: np.random.uniform(0, 1) > 0.999,
        lambda: torch.from_numpy(np.random.randn(2)).float(),
        lambda: OWN.random() < 0.001,
        lambda: NUMPY.normal(),
        lambda: IMPORTED(),
        lambda: np.random.default_rng().random(),
    ],
)
def test_random_numbers_that_matter(draw):
    with pytest.raises(ExportError, match="python-random") as caught:
        onnxsmith.export(lambda x: x + draw(), (X,), verify=False)
    assert "lambda:" in linecache.getline(__file__, caught.value.diagnostics[0].location.line)


def test_random_numbers_that_do_not_matter():
    def forward(self, x):
        skips = np.random.uniform(0, 1) < 0.1, random.random() < 0.1, torch.rand([]) < 0.1
        return x if self.training and any(skips) else x + np.random.RandomState(0).rand()

    before = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state()
    assert onnxsmith.export(module(forward), (X,)).verification
    assert before[0] == random.getstate() and before[1][1] == np.random.get_state()[2]
    assert torch.equal(before[2], torch.get_rng_state())


LIBRARY = """
import functools, torch
TABLES = {}

@functools.cache
def window():
    return torch.hann_window(2)

class Helper:
    @functools.lru_cache
    def ramp(self):
        return torch.arange(2.0)

    def table(self):
        if "one" not in TABLES:
            TABLES["one"] = torch.ones(2)
        return TABLES["one"]
"""


@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_no_traced_tensor_is_left(folder, tmp_path, monkeypatch):
    (tmp_path / folder).mkdir()
    (path := tmp_path / folder / "library.py").write_text(LIBRARY)
    spec = importlib.util.spec_from_file_location("library", path)
    monkeypatch.setitem(sys.modules, "library", library := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(library)

    def forward(self, x):
        x = x * library.window() + self.helper.ramp() + self.helper.table()
        return self.layer(x.sin() if len(x) > 4 else x)

    model, features = module(forward, helper=library.Helper(), layer=nn.ReLU()), []
    model.layer.register_forward_hook(lambda _, __, output: features.append(output))
    check_export(model, *ROWS, **N)
    assert {type(each) for each in features} == {torch.Tensor}


def test_other_threads_are_left_alone():
    asked, answered = threading.Semaphore(0), threading.Semaphore(0)
    log, done = [], threading.Event()
    flags = [torch.onnx.is_in_onnx_export, torch.compiler.is_exporting]

    def work():
        while asked.acquire() and not done.is_set():
            told = torch.compiler.is_exporting() is not False or any(flag() for flag in flags)
            fast = torch.backends.mha.get_fastpath_enabled()
            log.append((told, fast, random.random(), np.random.rand(), torch.rand(()).item()))
            answered.release()

    def forward(self, x):
        asked.release()
        answered.acquire()
        next(turns)
        return x + 1

    turns = itertools.count()
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    (thread := threading.Thread(target=work)).start()
    try:
        onnxsmith.export(module(forward, log=log), (X,))
    finally:
        done.set()
        asked.release()
        thread.join()
    python, numpy = random.Random(0), np.random.RandomState(0)
    draw = functools.partial(torch.rand, (), generator=torch.Generator().manual_seed(0))
    calls = range(next(turns))
    assert log == [(False, True, python.random(), numpy.rand(), draw().item()) for _ in calls]


def test_a_library_keeps_its_registries():
    class Lazy(dict):
        def values(self):
            raise AssertionError("this would import everything")

    known, table = set(), Lazy()

    def forward(x):
        known.add(type(table))
        return x + len(table)

    onnxsmith.export(forward, (torch.ones(2),))
    assert known == {Lazy}
