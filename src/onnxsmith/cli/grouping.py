"""Help that lists a command's options under headings."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

ANY_SOURCE = "Options"
HUB = "For a Hugging Face model"
TORCHSCRIPT = "For a TorchScript file"
SPEED = "Target and speed"
PRECISION = "Precision"
CHECKS = "Verification"
_ORDER = ("Arguments", ANY_SOURCE, HUB, TORCHSCRIPT, SPEED, PRECISION, CHECKS)


class GroupedCommand(TyperCommand):
    """Typer heeds `rich_help_panel` only in boxed help, which reads `x[0]` as markup."""

    def format_options(self, ctx: Any, formatter: Any) -> None:  # Typer keeps these types private
        groups: defaultdict[str, list[tuple[str, str]]] = defaultdict(list)
        for parameter in self.get_params(ctx):
            usual = "Arguments" if parameter.param_type_name == "argument" else ANY_SOURCE
            if record := parameter.get_help_record(ctx):
                groups[getattr(parameter, "rich_help_panel", None) or usual].append(record)
        for heading in sorted(groups, key=_ORDER.index):
            with formatter.section(heading):
                formatter.write_dl(groups[heading])
