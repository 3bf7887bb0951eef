"""Each ```python block in the docs runs, page by page in one namespace."""

import re
import runpy
from pathlib import Path

import pytest
import typer

from onnxsmith.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\(([^)#:\s]*)(?:#([^)]+))?\)")
WITH_OTHER_TOOLS_OPTIONS = ("CONTRIBUTING", "coverage", "migrating", "performance")


def text_of(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "page", [p for p in sorted(PAGES) if EXAMPLE.search(text_of(p))], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    script = tmp_path / "examples.py"  # scripts need their source in a file
    script.write_text("\n".join(EXAMPLE.findall(text_of(page))), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path(str(script), run_name="__main__")


def leads_somewhere(page, file, anchor):
    target = page.parent / file if file else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.+)", text_of(target), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_links_lead_somewhere():
    links = [(page, *link) for page in PAGES for link in LINK.findall(text_of(page))]
    assert links
    assert [link for link in links if not leads_somewhere(*link)] == []


def test_the_options_that_the_docs_name_exist():
    commands = typer.main.get_command(app).commands.values()
    known = {name for c in commands for x in c.params for name in (*x.opts, *x.secondary_opts)}
    lines = [
        line
        for page in PAGES
        for line in re.findall(r"^onnxsmith \w.*|`(?:onnxsmith )?--[^`]+`", text_of(page), re.M)
        if page.stem not in WITH_OTHER_TOOLS_OPTIONS
    ]
    named = {name for line in lines for name in re.findall(r"(?<![\w-])--\w[\w-]+", line)}
    assert named and named - known <= {"--help"}


def test_the_demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert runpy.run_path(str(ROOT / "examples" / "demo.py"))["error"] < 1e-4
