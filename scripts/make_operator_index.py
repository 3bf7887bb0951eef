"""Write the index of the families that register each torch operator. With --check, only compare."""

import json
import pkgutil
import sys
import traceback
from collections import defaultdict
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

from onnxsmith.exporter import operators
from onnxsmith.exporter.operators import registry

INDEX = Path(operators.__file__).with_name("index.json")
PREFIX = f"{operators.__name__}."


def family_being_imported() -> str:
    frames = (frame for frame, _ in traceback.walk_stack(None))
    innermost = next(frame for frame in frames if frame.f_code.co_name == "<module>")
    return innermost.f_globals["__name__"].removeprefix(PREFIX)


def name_of(key: registry.OperatorKey) -> str:
    """Such as "aten::add", for the operator or any of its overloads."""
    return key if isinstance(key, str) else "::".join(str(key).split(".")[:2])


def registrations() -> dict[str, dict[str, set[str]]]:
    """Run each family's module, and note what it enters in which table."""
    found: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))

    def note(table: registry.Table, keys: list[registry.OperatorKey], entry: object) -> None:
        for key in keys:
            found[table.title][name_of(key)].add(family_being_imported())

    families = [module.name for module in pkgutil.walk_packages(operators.__path__, PREFIX)]
    for family in families:  # which raises if two of them register one operator
        import_module(family)
    with patch.dict(sys.modules), patch.object(registry, "_enter", note):
        families = [family for family in families if family.count(".") > PREFIX.count(".")]
        for family in families:
            del sys.modules[family]
        for family in families:
            import_module(family)
    return found


def index() -> str:
    """One line for each operator, so that changes merge well."""
    tables = []
    for title, table in sorted(registrations().items()):
        lines = [f'  "{name}": {json.dumps(sorted(table[name]))}' for name in sorted(table)]
        tables.append(f' "{title}": {{\n' + ",\n".join(lines) + "\n }")
    return "{\n" + ",\n".join(tables) + "\n}\n"


if __name__ == "__main__":
    if "--check" not in sys.argv:
        INDEX.write_text(index(), encoding="utf-8", newline="\n")
    elif INDEX.read_text(encoding="utf-8") != index():
        sys.exit("the index is out of date: run python scripts/make_operator_index.py")
