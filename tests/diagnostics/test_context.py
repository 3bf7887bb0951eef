import logging
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from onnxsmith import diagnostics
from onnxsmith.diagnostics import Context, Level, Location, OnnxsmithError, report


def never():
    raise AssertionError("formatted for nobody")


def test_nested_contexts_collect_at_their_own_verbosity():
    with Context(Level.WARNING) as outer, Context() as inner:
        report("a", "note")
        report("b", lambda: "warning", level=Level.WARNING)
        report("c", never, level=Level.DEBUG)
    report("d", "too late")
    assert [d.message for d in outer.diagnostics] == ["warning"]
    assert [d.code for d in inner.diagnostics] == ["a", "b"]


def test_warnings_as_errors():
    with pytest.raises(OnnxsmithError, match="careful"), Context(warnings_as_errors=True) as seen:
        report("a", "fine")
        report("b", "careful", level=Level.WARNING)
    assert [(d.code, d.level) for d in seen.diagnostics] == [("a", Level.NOTE), ("b", Level.ERROR)]


def test_logging_receives_diagnostics_and_is_left_as_it_was(caplog, capsys):
    logger = logging.getLogger("onnxsmith")
    before = logger.level, list(logger.handlers), logger.propagate
    with pytest.raises(KeyError), Context(Level.DEBUG, verbose=True):
        report("a", "100% %s", level=Level.WARNING)
        raise KeyError
    assert (logger.level, logger.handlers, logger.propagate) == before
    assert caplog.messages == ["warning[a]: 100% %s"]
    assert capsys.readouterr().err == "warning[a]: 100% %s\n"


@pytest.mark.parametrize(
    ("setting", "shown"),
    [
        ("", "<string>:2: OnnxsmithWarning: [b]: 2\n"),
        ("warning", "warning[b]: 2\n"),
        ("1", "note[a]: 1\nwarning[b]: 2\n"),
    ],
)
def test_each_diagnostic_is_shown_once_and_the_import_is_light(setting, shown):
    code = (
        "import sys; from onnxsmith.diagnostics import *\n"
        "report('a', '1'); report('b', '2', level=Level.WARNING)\n"
        "assert not {'numpy', 'jinja2', 'rich'} & set(sys.modules)"
    )
    environment = {**os.environ, "ONNXSMITH_LOG": setting}
    done = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", shown)


def test_recorded_keeps_arguments_result_and_exception():
    @diagnostics.recorded
    def pop(items, *, at):
        return items.pop(at)

    with Context() as quiet, Context(Level.DEBUG) as seen:
        assert pop([1, 2], at=0) == 1
        with pytest.raises(IndexError):
            pop([], at=0)
    first, second = (d.message for d in seen.diagnostics)
    assert first.endswith("pop([1, 2], at=0) -> 1")
    assert second.endswith("pop([], at=0) raised IndexError: pop from empty list")
    assert not quiet.diagnostics


def test_recorded_formats_nothing_without_a_listener():
    shown = []

    class Loud:
        def __repr__(self):
            shown.append(self)
            return "Loud"

    with Context():
        diagnostics.recorded(id)(Loud())
    assert not shown


def test_stages_tallies_and_muting():
    begun = []
    with Context(on_stage=begun.append) as seen:
        with diagnostics.stage("outer"), diagnostics.stage("inner"):
            diagnostics.count("rules fired", "r", 2)
        with diagnostics.muted(), diagnostics.stage("hidden"):
            diagnostics.count("rules fired", "r")
            report("a", never, level=Level.WARNING)
    assert [(s.name, s.depth) for s in seen.stages] == [("outer", 0), ("inner", 1)]
    assert begun == ["outer", "inner"]
    assert seen.counts == {"rules fired": {"r": 2}}


def test_threads_do_not_hear_each_other():
    def work(name):
        with Context() as seen:
            for _ in range(200):
                report(name, "x")
        return {d.code for d in seen.diagnostics}

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, "ab")) == [{"a"}, {"b"}]


def test_an_error_shows_the_line_underlined(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "net.py").write_text("    é = f(x)\n", encoding="utf-8")
    error = OnnxsmithError(
        "a",
        "bad \x1b[2J",
        location=Location(str(file), 1, 9, 13),
        module_path="m.0",
        fix="one\ntwo",
    )
    assert str(error).splitlines() == [
        "error[a]: bad \\x1b[2J",
        "  at net.py:1 in m.0",
        "    é = f(x)",
        "        ^^^^",
        "  fix: one",
        "    two",
    ]


@pytest.mark.parametrize("name", [n for n in diagnostics.__all__ if n.endswith("Error")])
def test_errors_pickle(name):
    error = getattr(diagnostics, name)(
        "a", "b", location=Location("f.py", 3), fix="c", node=lambda: 0
    )
    error.program = lambda: 0
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), copy.diagnostics) == (type(error), str(error), error.diagnostics)


def test_a_warning_reaches_python_at_the_users_line():
    with pytest.warns(diagnostics.OnnxsmithWarning, match=r"^\[a\]: look") as caught:
        diagnostics.report("a", lambda: "look", level=Level.WARNING)
    assert [(x.filename, x.message.code) for x in caught] == [(__file__, "a")]
    assert pickle.loads(pickle.dumps(caught[0].message)).diagnostic.message == "look"


@pytest.mark.filterwarnings("error")
def test_notes_and_warnings_that_are_printed_or_muted_do_not_reach_python(capsys):
    diagnostics.report("a", "a note")
    with diagnostics.muted():
        diagnostics.report("a", "muted", level=Level.WARNING)
    with diagnostics.Context(verbose=True):
        diagnostics.report("a", "printed", level=Level.WARNING)
    assert capsys.readouterr().err == "warning[a]: printed\n"
