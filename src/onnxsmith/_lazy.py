"""Packages whose names are imported on first use, so that a job loads only what it needs."""

import re
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.resources import files
from importlib.util import find_spec
from typing import Any

from onnxsmith._collector import collector_paused


def lazy_names(package: str) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """A package's `__getattr__`, `__dir__` and `__all__`.

    Its names are listed once, in the `__init__.pyi` that editors and type checkers read.
    """
    names = vars(sys.modules[package])
    stub = files(package).joinpath("__init__.pyi").read_text(encoding="utf-8")
    imports = re.findall(r"from (\S+) import (\w+) as", stub)
    homes = {name: home for home, name in imports}

    def find(name: str) -> Any:
        if homes.get(name, package) != package:
            with collector_paused():
                names[name] = getattr(import_module(homes[name]), name)
            return names[name]
        if name.isidentifier() and name[0] != "_" and find_spec(f"{package}.{name}"):
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find, lambda: sorted({*names, *homes}), sorted(homes)
