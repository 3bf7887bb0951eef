"""Export transformers' architectures, record each result, and write docs/architectures.md."""

from __future__ import annotations

import argparse
import importlib
import pkgutil
import sys
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from . import results, tasks
from .isolation import isolated
from .results import Status

# Imported before the first fork, so that no architecture pays for them.
_SLOW_IMPORTS = (
    "torch._dynamo",
    "transformers.modeling_utils",
    "transformers.generation.utils",
    "transformers.processing_utils",
    "transformers.models.auto.processing_auto",
    "onnxsmith.hub.transformers.models",
)


def parse_arguments() -> argparse.Namespace:
    known = [module.name.replace("_", "-") for module in pkgutil.iter_modules(tasks.__path__)]
    parser = argparse.ArgumentParser(prog="python -m scripts.sweep", description=__doc__)
    parser.add_argument("task", nargs="?", choices=known, help="without it, every task")
    parser.add_argument("names", nargs="*", help="only these model types")
    parser.add_argument(
        "--only",
        action="append",
        choices=[*Status, "new"],
        help="only those whose last result was this; new ones have none",
    )
    parser.add_argument("--page", action="store_true", help="only write the page")
    parser.add_argument("--seconds", type=int, default=240, help="the limit for each architecture")
    parser.add_argument("--gigabytes", type=float, default=4, help="its limit of memory")
    parser.add_argument("--keep", type=Path, help="keep the checkpoints and exports in this folder")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks and warnings")
    cli = parser.parse_intermixed_args()
    cli.tasks = [] if cli.page else [cli.task] if cli.task else known
    return cli


def sweep(task_name: str, cli: argparse.Namespace) -> bool:
    """Whether no architecture that was tried is wrong or broken."""
    from .trial import try_architecture  # which imports torch, as --page need not

    task = importlib.import_module(f"{tasks.__name__}.{task_name.replace('-', '_')}").TASK
    if task.needs and not find_spec(task.needs):
        print(f"{task_name}: skipped, as it needs {task.needs}", flush=True)
        return True
    if unknown := [name for name in cli.names if name not in task.architectures]:
        sys.exit(f"{task_name} has no architecture {', '.join(unknown)}")
    for module in _SLOW_IMPORTS:
        importlib.import_module(module)
    last = {name: result.status for name, result in results.read(task_name).items()}
    names = cli.names or list(task.architectures)
    names = [name for name in names if not cli.only or last.get(name, "new") in cli.only]
    is_sound = True
    for name in names:
        trial = partial(try_architecture, task, name)
        kept = cli.keep and cli.keep / task_name / name
        result = isolated(trial, cli.seconds, cli.gigabytes, kept, cli.verbose)
        print(f"{result.status:11} {name} {result.cause}", flush=True)
        rows = results.read(task_name) | {name: result}
        results.write(task_name, {x: rows[x] for x in rows if x in task.architectures})
        is_sound &= result.status not in (Status.BROKEN, Status.WRONG)
    print(f"{task_name}: {results.tally(results.read(task_name))}", flush=True)
    return is_sound


def main() -> int:
    cli = parse_arguments()
    if not cli.verbose:
        warnings.simplefilter("ignore")
    try:
        are_sound = [sweep(task, cli) for task in cli.tasks]
    finally:
        results.write_page()
    return 0 if all(are_sound) else 1


if __name__ == "__main__":
    sys.exit(main())
