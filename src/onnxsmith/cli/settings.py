"""Options of the form NAME=VALUE."""

from __future__ import annotations

import typer


def settings(given: list[str] | None, option: str, form: str) -> dict[str, str]:
    """The values by name. A name may hold "=" itself."""
    found: dict[str, str] = {}
    for setting in given or ():
        name, _, value = setting.rpartition("=")
        if not name or not value:
            raise typer.BadParameter(f"{setting!r} is not {form}", param_hint=option)
        if found.setdefault(name, value) != value:
            raise typer.BadParameter(f"{name!r} is given twice", param_hint=option)
    return found


def axis_sizes(given: list[str] | None) -> dict[str, int]:
    sizes = settings(given, "--size", "AXIS=N")
    for axis, number in sizes.items():
        if not number.isdecimal():
            raise typer.BadParameter(f"'{axis}={number}' is not AXIS=N", param_hint="--size")
    return {axis: int(number) for axis, number in sizes.items()}
