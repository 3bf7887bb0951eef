"""The modules of `language` form no import cycle, with imports for type checkers included."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

from onnxsmith import language

PACKAGE = language.__name__


def imported_siblings(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module == PACKAGE:
            yield from (alias.name for alias in node.names)
        # A module's name in a string is for `import_module`.
        name = getattr(node, "module", None) or getattr(node, "value", None)
        if isinstance(name, str) and name.startswith(f"{PACKAGE}."):
            yield name.removeprefix(f"{PACKAGE}.")


def test_no_cycle():
    files = Path(language.__file__).parent.glob("*.py")
    imports = {file.stem: set(imported_siblings(file)) for file in files}
    order = list(TopologicalSorter(imports).static_order())
    assert order.index("source") < order.index("runtime") < order.index("function")
    # The rewriter knows nothing of the back end that runs its code.
    assert imports["source"] == {"expressions", "scopes", "statements"}
