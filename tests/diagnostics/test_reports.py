import html
import json
import os
import re
import shutil
import subprocess

import pytest
from sarif import loader

from onnxsmith import diagnostics
from onnxsmith.diagnostics import (
    Difference,
    ExportError,
    Level,
    Location,
    OnnxsmithError,
    Trial,
    Verification,
    reporting,
)

MARKUP = "<img src=x onerror=alert(1)> {0} [a](b) {{ 7 * 7 }}"
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
    --disable-component-update --disable-sync --dump-dom"""


@pytest.fixture
def failed(tmp_path, monkeypatch):
    """The folder of a failed run's reports, with markup wherever a user's text can be."""
    monkeypatch.chdir(tmp_path)
    (source := tmp_path / "my nét.py").write_text(
        f"a = 1\nb = f(a)  # {MARKUP}\n", encoding="utf-8"
    )
    wrong = Difference(MARKUP, MARKUP, 0.5, 0.25, problem=MARKUP)
    layers = [*(Difference(f"v{i}", "f32[1]", 1e-7, 1e-7) for i in range(999)), wrong]
    trials = [Trial(MARKUP, skipped=MARKUP), Trial("n=3", (wrong,))]
    with pytest.raises(ExportError), reporting(True, artifacts_dir="out", title=MARKUP):
        with diagnostics.stage(MARKUP):
            for group in ("operators before", "operators after", "rules fired"):
                diagnostics.count(group, MARKUP)
        diagnostics.report("stage", "no location", level=Level.WARNING)
        diagnostics.record_verification(Verification(trials, layers=layers, first_difference=wrong))
        where = Location(str(source), 2, 4, 8)
        raise ExportError("graph-cycle", MARKUP, location=where, module_path=MARKUP, fix=MARKUP)
    return tmp_path / "out"


def test_sarif_fields(failed):
    (run,) = json.loads((failed / "onnxsmith_report.sarif").read_text())["runs"]
    warning, error = run["results"]
    assert (warning["level"], error["level"]) == ("warning", "error")
    caller = warning["locations"][0]["physicalLocation"]
    assert caller["artifactLocation"]["uri"].endswith("test_reports.py")
    assert "reporting(True" in caller["region"]["snippet"]["text"]
    assert run["tool"]["driver"]["rules"][error["ruleIndex"]]["id"] == "graph-cycle"
    assert run["invocations"] == [{"executionSuccessful": False}]
    assert "{{0}} [a] (b)" in error["message"]["text"]
    assert error["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "my%20n%C3%A9t.py", "uriBaseId": "%SRCROOT%"},
        "region": {"startLine": 2, "startColumn": 5, "endColumn": 9, "snippet": {"text": "f(a)"}},
    }


def test_sarif_tools_reads_the_file(failed):
    records = loader.load_sarif_file(str(failed / "onnxsmith_report.sarif")).get_records()
    assert [(r["Code"], r["Severity"]) for r in records] == [
        ("stage", "warning"),
        ("graph-cycle", "error"),
    ]
    assert records[1]["Line"] == 2


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_in_a_browser(failed, tmp_path):
    flags = FLAGS.split()
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        flags.append("--no-sandbox")
    page = (failed / "onnxsmith_report.html").as_uri()
    command = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", page]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120).stdout
    assert "<h1>Mismatch</h1>" in dom
    assert re.findall("<h2>(.*?)</h2>", dom) == [
        "Diagnostics",
        "Error by layer",
        "Error per output and size",
        "Time per stage",
        "Operators",
        "rules fired",
    ]
    assert not re.search("<(img|script|link|a)\\b", dom)
    assert f"<mark>   2  b = f(a)  # {html.escape(MARKUP)}</mark>" in dom
    assert (dom.count("<rect"), dom.count('<rect class="error"')) == (200, 1)


@pytest.mark.parametrize(
    ("verification", "verdict"),
    [
        (Verification([Trial("example", (Difference("y", "f32[1]"),))]), "Verified"),
        (Verification(unverified="no weights"), "Unverified"),
        (None, "Done, without verification"),
    ],
)
def test_verdicts(tmp_path, verification, verdict):
    with reporting(tmp_path / "r.html"):
        if verification is not None:
            diagnostics.record_verification(verification)
    assert f"<h1>{verdict}</h1>" in (tmp_path / "r.html").read_text(encoding="utf-8")


def test_any_exception_is_reported(tmp_path):
    with pytest.raises(ZeroDivisionError), reporting(tmp_path / "r.sarif"):
        divmod(1, 0)
    (result,) = json.loads((tmp_path / "r.sarif").read_text())["runs"][0]["results"]
    assert result["message"]["text"].startswith("ZeroDivisionError")


@pytest.mark.parametrize("name", ["model.onnx", "model.onnx/r.html"])
def test_a_bad_destination_is_refused_before_the_work(tmp_path, name):
    (tmp_path / "model.onnx").write_text("kept")
    with pytest.raises(OnnxsmithError, match="bad-report"), reporting(tmp_path / name):
        pytest.fail("the work began")
    assert (tmp_path / "model.onnx").read_text() == "kept"


def test_a_failed_write_does_not_hide_the_first_error(tmp_path):
    with pytest.raises(KeyError) as caught, reporting(tmp_path / "gone" / "r.html"):
        (tmp_path / "gone").rmdir()
        raise KeyError
    assert "bad-report" in caught.value.__notes__[0]
