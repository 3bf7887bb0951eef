"""Following both sides of each Python branch on a size or a value.

The module that holds a branch is run once for each way through it, and the results are joined as
it returns, so branches in different modules do not multiply. Where they cannot be joined, the
trace starts again with the module's parent in that role, and so on up to the model itself.
"""

from __future__ import annotations

import dis
import functools
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import TYPE_CHECKING, Any

from onnxsmith.diagnostics import ExportError, OnnxsmithError, shorten
from onnxsmith.exporter.capture.control.joining import Side, Unjoinable, join
from onnxsmith.exporter.capture.control.snapshot import Snapshot, refill
from onnxsmith.exporter.capture.signals import Abort, Restart
from onnxsmith.exporter.capture.tensors import Traced, owner
from onnxsmith.exporter.torch_internals import call_module, has_hooks, python_source
from onnxsmith.exporter.trace.checks import Cause
from onnxsmith.sizes.scalars import Condition, opposite

if TYPE_CHECKING:
    from onnxsmith.exporter.capture.tracer import Tracer

MOST_DECISIONS = 40  # in one run of one module
MOST_PATHS = 128  # through one module
# The parts of torch whose own `raise` judges the arguments, and not our tensors.
_CHECKING = {"nn", "functional", "distributions", "_higher_order_ops"}


class _Watch(BaseException):
    """The sides change different containers, so each must run again and describe them all."""


@dataclass
class _Scope:
    module_class: type | None  # None for the model itself and for bodies of control flow
    depth: int
    born: int
    decisions: list[Any] = field(default_factory=list)
    forced: list[Any] = field(default_factory=list)  # sides that this run is to take when asked
    paths: int = 0


@dataclass
class _Failure:
    """How a side ended that no valid input takes, or that cannot be traced."""

    error: Exception
    cause: Cause


class Branches:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._shape_env = tracer, tracer.shape_env
        self.paths_of: dict[int, str] = {}
        self._modules: list[Any] = []
        self._scopes: list[_Scope] = []
        self._branching: set[type] = set()
        self._unjoinable: set[type] = set()
        self._renumbered: set[type] = set()  # whose sides' Python numbers became symbolic ones
        self._by_class: dict[type, Snapshot] = {}
        self.snapshot = Snapshot([])  # of the whole model

    def watch(self, state: Iterable[Any]) -> None:
        """Put back, with the model's state, some that was only found while it ran."""
        self.snapshot.add(state)

    def module_path(self) -> str | None:
        paths = (self.paths_of.get(id(module)) for module in reversed(self._modules))
        return next((path for path in paths if path is not None), None) or None

    def call_module(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = python_source(module)
        self._tracer.shims.prepare(type(module))
        self._tracer.watcher.check_bools()
        self._modules.append(module)
        try:
            if type(module) not in self._branching:
                return call_module(module, *args, **kwargs)
            if has_hooks(module):  # a hook may change what no snapshot sees
                self._give_up(type(module))
            run = functools.partial(call_module, module, *args, **kwargs)
            return self.explore(run, (module, args, kwargs), type(module))
        finally:
            self._modules.pop()

    def decide(self, condition: Condition) -> bool:
        shape_env, scope = self._shape_env, self._scopes[-1]
        self._tracer.watcher.asked.add(condition)
        # Not before it is asked for, so that what comes earlier is the same on both sides.
        for side in (condition, opposite(condition)):
            if side in scope.forced:
                scope.forced.remove(side)
                shape_env.follow(side)
        if (settled := shape_env.settled(condition)) is not None:
            return settled
        if self._tracer.shims.repair(sys._getframe(1), for_number=False):
            raise Restart
        for module in reversed(self._modules[scope.depth :]):
            if type(module) not in self._unjoinable and self.paths_of.get(id(module)) != "":
                self._branching.add(type(module))
                raise Restart
        if len(scope.decisions) == MOST_DECISIONS:
            raise self._tracer.error(
                "too-many-branches",
                "a Python loop runs for as long as a size or a tensor's value says",
                fix="write it with torch.while_loop(cond_fn, body_fn, carried_inputs)",
            )
        taken = bool(shape_env.hint(condition))
        shape_env.branches.setdefault(condition, self._tracer.origin())
        shape_env.follow(side := condition if taken else opposite(condition))
        scope.decisions.append((side, self._tracer.origin()))
        return taken

    def about_to_reshape(self, tensor: Traced) -> None:
        """A change of shape in place cannot be undone, so the tensor must be the scope's own."""
        for scope in self._scopes:
            if scope.module_class and tensor.born < scope.born:
                self._give_up(scope.module_class)

    def retreat(self) -> bool:
        """After a failure, keep plain the numbers that joins made symbolic, if there are any."""
        classes, self._renumbered = self._renumbered, set()
        self._branching -= classes
        self._unjoinable |= classes
        return bool(classes)

    def explore(
        self, run: Callable[[], Any], state: Iterable[Any] = (), module_class: type | None = None
    ) -> Any:
        """Call `run` once for each way through it, and return one result that stands for all.

        `state` is put back between the runs. Changes to it are kept only for a module.
        """
        tracer, shape_env = self._tracer, self._shape_env
        scope = _Scope(module_class, len(self._modules), tracer.memory.now())
        snapshot = Snapshot(state, self._by_class) if self._scopes else self.snapshot
        outer = shape_env.path
        if not self._scopes:
            snapshot.add(state)
            snapshot.watched.clear()
            tracer.shims.prepare_functions(snapshot.reached(FunctionType))
        after = outer.fork()
        if module_class and not snapshot.is_whole:
            self._give_up(module_class)

        def follow(forced: list[Any]) -> Side | _Failure:
            shape_env.path = outer.fork()
            scope.forced = [side for side, _ in forced]
            scope.decisions = decisions = list(forced)
            outcome = self._run_once(run, scope, snapshot)
            after.absorb(shape_env.path)
            # With a size frozen, this trace will not be kept, and its branches may have no end.
            for position in reversed(
                range(len(forced), 0 if self._shape_env.pins else len(decisions))
            ):
                side, origin = decisions[position]
                scope.paths += 1
                if scope.paths == MOST_PATHS:
                    raise Abort(_too_many_paths(origin))
                other = follow([*decisions[:position], (opposite(side), origin)])
                shape_env.path.sides = [*outer.sides, *(side for side, _ in decisions[:position])]
                shape_env.path.guarded = list(outer.guarded)
                outcome = self._joined(side, origin, outcome, other, scope)
                after.absorb(shape_env.path)
            return outcome

        self._scopes.append(scope)
        try:
            while True:
                try:
                    outcome = follow([])
                    break
                except _Watch as watch:
                    snapshot.watched |= watch.args[0]
                    scope.paths = 0
        finally:
            self._scopes.pop()
            shape_env.path = after
        if isinstance(outcome, _Failure):
            raise outcome.error
        if outcome.renumbered:
            self._renumbered.update(filter(None, [module_class]))
            roots = [outcome.result, *(contents for _, contents in outcome.changes)]
            outcome.result = snapshot.renumber(roots, outcome.numbers)[0]
        self._resume(outcome, scope)
        return outcome.result

    def _run_once(
        self, run: Callable[[], Any], scope: _Scope, snapshot: Snapshot
    ) -> Side | _Failure:
        tracer, memory = self._tracer, self._tracer.memory
        calls, writes, pins = len(tracer.log), len(memory.journal), len(self._shape_env.pins)
        changes = None
        try:
            result = run()
            if tracer.failure:
                raise Abort(_caught(tracer.failure))
            changes = snapshot.undo()
            changes = changes if scope.module_class else []
            structure, found, numbers = snapshot.describe(
                [result, *([id(c).to_bytes(8), new] for c, new in changes)]
            )
            tensors = [memory.stand_in(tensor) for tensor in found]
            refs = [memory.read(tensor) for tensor in tensors]
        except Exception as error:
            cause = _cause_of(error) or (None if self._shape_env.has_witness() else Cause.EXPORT)
            if not scope.decisions or self._shape_env.on_example() or cause is None:
                changes = None if scope.decisions or not scope.module_class else []
                raise
            memory.undo(writes, scope.born)
            del self._shape_env.pins[pins:]
            tracer.failure = None
            return _Failure(error, cause)
        finally:
            if changes is None:
                snapshot.undo()
        written = memory.undo(writes, scope.born)
        return Side(result, changes, structure, tensors, refs, numbers, written, tracer.log[calls:])

    def _joined(
        self,
        side: Condition,
        origin: Any,
        this: Side | _Failure,
        other: Side | _Failure,
        scope: _Scope,
    ) -> Side | _Failure:
        if isinstance(this, Side) and isinstance(other, Side):
            mine, theirs = ({id(held) for held, _ in each.changes} for each in (this, other))
            if mine != theirs:
                raise _Watch(mine | theirs)
            try:
                return join(
                    self._tracer, side, origin, this, other, scope.born, not scope.module_class
                )
            except Unjoinable as problem:
                if scope.module_class:
                    self._give_up(scope.module_class)
                condition = self._tracer.record.format(side)
                message = f"the two sides of a branch on {condition} return {problem}"
                fix = "return the same structure and types on both sides, or make the axis static"
                raise Abort(
                    ExportError(
                        "branch-mismatch",
                        message,
                        location=origin.location,
                        module_path=origin.module_path,
                        fix=fix,
                    )
                ) from None
        if isinstance(this, Side):
            assert isinstance(other, _Failure)
            return self._checked(this, side, origin, other)
        return (
            self._checked(other, opposite(side), origin, this) if isinstance(other, Side) else this
        )

    def _checked(self, good: Side, holds: Condition, origin: Any, failure: _Failure) -> Side:
        """The side that did not fail, with an input check that it is the one taken."""
        tracer, error = self._tracer, failure.error
        reason = shorten(f"{type(error).__name__}: {error}", 200)
        on_data = self._shape_env.require(holds, reason, origin, failure.cause)
        if on_data is not True:
            token, calls = tracer.guards.token, len(tracer.log)
            _, before = good.written.get(id(token), (token, token.ref))
            good.written[id(token)] = token, tracer.guards.guarded(before, on_data, reason)
            good.calls = good.calls + tracer.log[calls:]
        return good

    def _resume(self, side: Side, scope: _Scope) -> None:
        """Leave Python's objects and the tensors as the joined side has them."""
        memory = self._tracer.memory
        for container, contents in side.changes:
            refill(container, contents)
        for tensor, ref in side.written.values():
            memory.write(tensor, ref)
        for tensor, ref in zip(side.tensors, side.refs):
            if tensor.born > scope.born and memory.read(tensor) is not ref:
                memory.become(tensor, memory.wrap(ref))
        for tensor in side.ambiguous if scope.module_class else ():
            owner(tensor).on_write = functools.partial(self._give_up, scope.module_class)

    def _give_up(self, module_class: Any) -> None:
        self._branching.discard(module_class)
        self._unjoinable.add(module_class)
        raise Restart


def _cause_of(error: Exception) -> Cause | None:
    """Who would raise this in eager PyTorch too. None if tracing may be to blame."""
    if hasattr(error, "rejected"):
        return Cause.TORCH if error.rejected else None
    earlier = error.__cause__ or error.__context__
    if isinstance(earlier, TypeError | AttributeError | OnnxsmithError):
        return None  # a library has caught what a symbolic size caused, and raised its own error
    if isinstance(error, IndexError | ZeroDivisionError):
        return Cause.MODEL
    frame = list(traceback.walk_tb(error.__traceback__))[-1][0]
    package = frame.f_globals.get("__name__", "").split(".")
    if package[0] == "onnxsmith" or (
        package[0] == "torch" and not _CHECKING.issuperset(package[1:2])
    ):
        return None
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return Cause.MODEL if instruction in ("RAISE_VARARGS", "UNPACK_SEQUENCE") else None


def _caught(origin: Any) -> ExportError:
    return ExportError(
        "forward-failed",
        "this fails at some sizes of a dynamic axis, and the model catches the error",
        location=origin.location,
        module_path=origin.module_path,
        fix="test the size with `if` in place of `try`",
    )


def _too_many_paths(origin: Any) -> ExportError:
    return ExportError(
        "too-many-branches",
        f"there are more than {MOST_PATHS} ways through the branches of one function",
        location=origin.location,
        module_path=origin.module_path,
        fix="use torch.where or torch.cond, or move each branch into a submodule",
    )
