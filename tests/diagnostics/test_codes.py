import ast
import tomllib
from collections import Counter
from pathlib import Path

import pytest
from typer.testing import CliRunner

import onnxsmith
from onnxsmith import diagnostics
from onnxsmith.cli import app
from onnxsmith.diagnostics import catalog

SOURCE = Path(onnxsmith.__file__).parent
TAKE_A_CODE = {"report", "Diagnostic", *(n for n in diagnostics.__all__ if n.endswith("Error"))}


def test_every_code_has_an_entry_and_every_entry_a_use():
    trees = [ast.parse(file.read_text(encoding="utf-8")) for file in SOURCE.rglob("*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    used = {
        call.args[0].value
        for call in nodes
        if isinstance(call, ast.Call) and call.args and isinstance(call.args[0], ast.Constant)
        if getattr(call.func, "id", getattr(call.func, "attr", None)) in TAKE_A_CODE
    }
    assert "unknown-code" in used
    assert used - set(catalog.entries()) == set()
    assert set(catalog.entries()) - {n.value for n in nodes if isinstance(n, ast.Constant)} == set()


def test_no_code_is_defined_twice():
    tables = (SOURCE / "diagnostics" / "codes").glob("*.toml")
    codes = Counter(c for table in tables for c in tomllib.loads(table.read_text(encoding="utf-8")))
    assert [code for code, times in codes.items() if times > 1] == []


def test_the_docs_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "codes.md"
    command = "onnxsmith explain --markdown > docs/codes.md"
    assert page.read_text(encoding="utf-8") == catalog.markdown() + "\n", f"run: {command}"


def test_explain():
    run = CliRunner().invoke
    assert "ONNX graphs are acyclic" in run(app, ["explain", "graph-cycle"]).output
    assert "The graph has a cycle" in run(app, ["explain"]).output
    with pytest.raises(onnxsmith.OnnxsmithError, match="did you mean graph-cycle"):
        diagnostics.explain("graph-cylce")
