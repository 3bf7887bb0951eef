"""`onnxsmith bench`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxsmith import diagnostics
from onnxsmith.cli.settings import axis_sizes
from onnxsmith.cli.shared import ProviderOption, print_table, running
from onnxsmith.diagnostics.diagnostic import printable

if TYPE_CHECKING:
    from onnxsmith.benchmarking import Estimate, Timing, Workload

_PROFILE_ROWS = 12
_LONGEST = 3600


def command(
    models: Annotated[list[Path], typer.Argument(help="The first is the one to compare with.")],
    inputs: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE.npz", help="One call's inputs by name. May be repeated."),
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="AXIS=N", help="Fix a dynamic axis in generated inputs."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="The seed of generated inputs.")] = 0,
    threads: Annotated[
        int, typer.Option(min=0, max=1024, help="With 0, the runtime chooses how many.")
    ] = 0,
    provider: ProviderOption = None,
    seconds: Annotated[
        float, typer.Option(min=0, max=_LONGEST, help="How long to measure, for all the models.")
    ] = 5,
    profile: Annotated[bool, typer.Option(help="Show the time by operator and by module.")] = True,
) -> None:
    """Time models in turns on the same inputs, in ONNX Runtime on the CPU or on a provider."""
    from onnxsmith import benchmarking

    profile = profile and provider is None  # the host's clock says little of a device's kernels
    sizes = axis_sizes(size)
    with running("bench"):
        with diagnostics.stage("load"):
            workloads, label = benchmarking.prepare(models, inputs or (), sizes, seed)
            runs = [each.runner(threads, provider) for each in workloads]
        with diagnostics.stage("time"):
            timings = benchmarking.time_in_turns(runs, seconds)
        del runs  # the sessions hold the weights
        with diagnostics.stage("profile"):
            profiles = [benchmarking.profile(each, threads) for each in workloads if profile]
    print_table(("inputs", "threads", "rounds"), [(label, threads or "default", timings[0].rounds)])
    print()
    _print_timings(workloads, timings)
    if profiles:
        _print_profile("operator", workloads, [each.by_operator for each in profiles])
        _print_profile("module", workloads, [each.by_module for each in profiles])


def _print_timings(workloads: Sequence[Workload], timings: Sequence[Timing]) -> None:
    headers = ["model", "ms a call (95% interval)", "items a second"]
    rows = [
        [
            str(workload.path),
            _with_interval(timing.seconds, 1e3 / len(workload.calls)),
            _figure(workload.items / timing.seconds.median),
        ]
        for workload, timing in zip(workloads, timings)
    ]
    if len(rows) > 1:
        headers.append("times as fast")
        for row, timing in zip(rows[1:], timings[1:]):
            row.append(_with_interval(timing.speedup, 1))
    print_table(headers, rows)


def _print_profile(
    kind: str, workloads: Sequence[Workload], times: Sequence[Mapping[str, float]]
) -> None:
    largest = Counter({name: max(own.get(name, 0) for own in times) for x in times for name in x})
    shown = [name for name, _ in largest.most_common(_PROFILE_ROWS)]
    groups = {name: [name] for name in shown}
    if rest := largest.keys() - shown:
        groups[f"{len(rest)} more"] = list(rest)

    def cell(names: list[str], own: Mapping[str, float], calls: int) -> str:
        part = sum(own.get(name, 0) for name in names)
        return f"{_figure(part * 1e3 / calls)} ms ({part / sum(own.values()):.0%})" if part else ""

    calls = len(workloads[0].calls)
    rows = [[title, *(cell(names, own, calls) for own in times)] for title, names in groups.items()]
    print()
    print_table([kind, *(printable(str(each.path)) for each in workloads)], rows)


def _with_interval(estimate: Estimate, scale: float) -> str:
    median, low, high = (_figure(number * scale) for number in estimate)
    return f"{median} ({low} to {high})"


def _figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:#.3g}".rstrip(".")
