"""Following both sides of each Python branch on a size or a value.

A scope is a stretch of the model that can be run again: the call of a module, the body of a loop,
or the whole model. The innermost scope around a branch is run once for each way through it, and the
results are joined as it ends, so branches in different scopes do not multiply. Where they cannot be
joined, the trace starts again with the next scope outwards in that role.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import NoReturn, TypeAlias, TypeVar

from onnxsmith.diagnostics import shorten
from onnxsmith.exporter.capture.control.failures import Failure, cause_of
from onnxsmith.exporter.capture.control.joining import Side, Unjoinable, join
from onnxsmith.exporter.capture.control.path_state import PathState
from onnxsmith.exporter.capture.control.snapshot import Snapshot, refill
from onnxsmith.exporter.capture.data_guards import DataGuards
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.origins import abort
from onnxsmith.exporter.capture.python.builtin_patches import BuiltinPatches
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.capture.signals import Reason, Restart
from onnxsmith.exporter.proxies.tensors import Traced, owner
from onnxsmith.exporter.torch_internals import call_module, has_hooks, torch
from onnxsmith.exporter.trace.checks import Cause
from onnxsmith.ir import Origin
from onnxsmith.sizes.scalars import Condition, opposite

MOST_DECISIONS = 40  # in one run of one scope
MOST_PATHS = 128  # through one scope

Result = TypeVar("Result")
# Names a scope from one run to the next. For the call of a module, it is the module's class;
# for a statement, its code and its offset there.
ScopeKey: TypeAlias = type | tuple[CodeType, int]
Decision: TypeAlias = tuple[Condition, Origin]  # the side that is taken, and the branch's line


class _MoreState(BaseException):
    """The sides change different containers, so each must run again and describe them all."""

    def __init__(self, containers: set[int]) -> None:
        self.containers = containers


@dataclass
class _Scope:
    key: ScopeKey | None  # None for the model itself and for bodies, which no scope can replace
    depth: int  # how many candidates were open at its start
    state: PathState
    decisions: list[Decision] = field(default_factory=list)
    forced: list[Condition] = field(default_factory=list)  # sides that this run is to take
    paths: int = 0


class Branches:
    def __init__(
        self, recorder: Recorder, memory: Memory, guards: DataGuards, builtins: BuiltinPatches
    ) -> None:
        self._recorder, self._memory, self._guards, self._builtins = (
            recorder,
            memory,
            guards,
            builtins,
        )
        self._shape_env, self._origins = recorder.shape_env, recorder.origins
        self.asked: set[Condition] = set()  # that Python took as a plain bool
        self._candidates: list[ScopeKey] = []  # that are running, and could be made scopes
        self._scopes: list[_Scope] = []
        self._branching: set[ScopeKey] = set()
        self._unjoinable: set[ScopeKey] = set()
        self._renumbered: set[ScopeKey] = set()  # whose sides' Python numbers became symbolic ones
        self._by_class: dict[type, Snapshot] = {}
        self.snapshot = Snapshot([])  # of the whole model

    def watch(self, state: Iterable[object]) -> None:
        """Put back, with the model's state, some that was only found while it ran."""
        self.snapshot.add(state)

    def call_module(
        self, module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        key, run = type(module), functools.partial(call_module, module, *args, **kwargs)
        if key in self._branching and has_hooks(module):  # a hook may change what no snapshot sees
            self._widen(key)
        is_model = self._origins.module_paths.get(id(module)) == ""
        self._origins.modules.append(module)
        try:
            if is_model and key not in self._branching:
                return run()
            return self.run_scope(key, run, (module, args, kwargs))
        finally:
            self._origins.modules.pop()

    def run_scope(
        self, key: ScopeKey, run: Callable[[], Result], state: Iterable[object]
    ) -> Result:
        """Call `run`, which can change `state`: once, until it is found to hold a branch."""
        self._candidates.append(key)
        try:
            return self.explore(run, state, key) if key in self._branching else run()
        finally:
            self._candidates.pop()

    def decide(self, condition: Condition) -> bool:
        shape_env, scope = self._shape_env, self._scopes[-1]
        self.asked.add(condition)
        # Not before it is asked for, so that what comes earlier is the same on both sides.
        for side in (condition, opposite(condition)):
            if side in scope.forced:
                scope.forced.remove(side)
                shape_env.follow(side)
        if (settled := shape_env.settled(condition)) is not None:
            return settled
        if self._builtins.patch_asker(sys._getframe(1), for_number=False):
            raise Restart(Reason.PATCHED_BUILTIN)
        for key in reversed(self._candidates[scope.depth :]):
            if key not in self._unjoinable:
                self._branching.add(key)
                raise Restart(Reason.NEW_SCOPE)
        if len(scope.decisions) == MOST_DECISIONS:
            raise self._origins.error(
                "too-many-branches",
                "a Python loop runs for as long as a size or a tensor's value says",
                fix="write it with torch.while_loop(cond_fn, body_fn, carried_inputs)",
            )
        taken = bool(shape_env.hint(condition))
        shape_env.branches.setdefault(condition, self._origins.here())
        shape_env.follow(side := condition if taken else opposite(condition))
        scope.decisions.append((side, self._origins.here()))
        return taken

    def about_to_reshape(self, tensor: Traced) -> None:
        """A change of shape in place cannot be undone, so the tensor must be the scope's own."""
        for scope in self._scopes:
            if scope.key and tensor.born < scope.state.born:
                self._widen(scope.key)

    def keep_numbers_plain(self) -> bool:
        """Give up the scopes whose joins made numbers symbolic. Returns whether there were any."""
        keys, self._renumbered = self._renumbered, set()
        self._branching -= keys
        self._unjoinable |= keys
        return bool(keys)

    def join_later(self) -> None:
        """Leave all branches to the next scopes outwards. Returns only if there are none."""
        if self._branching:
            self._unjoinable |= self._branching
            self._branching = set()
            raise Restart(Reason.WIDER_SCOPE)

    def explore(
        self, run: Callable[[], Result], roots: Iterable[object] = (), key: ScopeKey | None = None
    ) -> Result:
        """Call `run` once for each way through it, and return one result that stands for all.

        What `roots` reach is put back between the runs. Changes to it are kept only with a `key`.
        """
        born = self._memory.now()
        snapshot = Snapshot(roots, self._by_class) if self._scopes else self._model_snapshot(roots)
        if key and not snapshot.is_whole:
            self._widen(key)
        state = PathState(self._recorder, self._memory, snapshot, born)
        self._scopes.append(scope := _Scope(key, len(self._candidates), state))
        try:
            outcome = self._follow_all(run, scope)
        finally:
            self._scopes.pop()
            state.close()
        if isinstance(outcome, Failure):
            raise outcome.error
        if outcome.renumbered:
            if key:
                self._renumbered.add(key)
            roots = [outcome.result, *(contents for _, contents in outcome.changes)]
            outcome.result = snapshot.renumber(roots, outcome.numbers)[0]
        self._resume(outcome, scope)
        return outcome.result

    def _model_snapshot(self, roots: Iterable[object]) -> Snapshot:
        self.snapshot.add(roots)
        self.snapshot.watched.clear()
        self._builtins.prepare_functions(self.snapshot.reached(FunctionType))
        return self.snapshot

    def _follow_all(self, run: Callable[[], object], scope: _Scope) -> Side | Failure:
        while True:  # ends, as the watched containers only grow
            try:
                return self._follow(run, scope, [])
            except _MoreState as more:
                scope.state.snapshot.watched |= more.containers
                scope.paths = 0

    def _follow(
        self, run: Callable[[], object], scope: _Scope, forced: list[Decision]
    ) -> Side | Failure:
        """The join of all the ways that start with the `forced` decisions."""
        state = scope.state
        state.fork()
        scope.forced = [side for side, _ in forced]
        scope.decisions = decisions = list(forced)
        outcome = self._run_once(run, scope)
        state.keep_facts()
        if self._shape_env.specialized:
            return outcome  # this trace will not be kept, and its branches may have no end
        for position in reversed(range(len(forced), len(decisions))):
            (side, origin), earlier = decisions[position], decisions[:position]
            scope.paths += 1
            if scope.paths == MOST_PATHS:
                message = (
                    f"there are more than {MOST_PATHS} ways through the branches of one function"
                )
                fix = "use torch.where or torch.cond, or move each branch into a submodule"
                raise abort("too-many-branches", message, origin, fix)
            other = self._follow(run, scope, [*earlier, (opposite(side), origin)])
            state.return_to(side for side, _ in earlier)
            outcome = self._joined(side, origin, outcome, other, scope)
            state.keep_facts()
        return outcome

    def _run_once(self, run: Callable[[], object], scope: _Scope) -> Side | Failure:
        state, memory = scope.state, self._memory
        changes = None
        try:
            result = run()
            if failure := self._recorder.failure:
                message = (
                    "this fails at some sizes of a dynamic axis, and the model catches the error"
                )
                raise abort(
                    "forward-failed", message, failure, "test the size with `if` in place of `try`"
                )
            changes = state.restore_python()
            changes = changes if scope.key else []
            structure, found, numbers = state.snapshot.describe(
                [result, *([id(c).to_bytes(8), new] for c, new in changes)]
            )
            tensors = [memory.stand_in(tensor) for tensor in found]
            refs = [memory.read(tensor) for tensor in tensors]
        except Exception as error:
            cause = cause_of(error, self._recorder.rejections.get(error))
            if cause is None and not self._shape_env.has_witness():
                cause = Cause.EXPORT
            if not scope.decisions or self._shape_env.on_example() or cause is None:
                changes = None if scope.decisions or not scope.key else []
                raise
            state.discard()
            return Failure(error, cause)
        finally:
            if changes is None:
                state.restore_python()
        written = state.restore_tensors()
        return Side(result, changes, structure, tensors, refs, numbers, written, state.entries())

    def _joined(
        self,
        side: Condition,
        origin: Origin,
        this: Side | Failure,
        other: Side | Failure,
        scope: _Scope,
    ) -> Side | Failure:
        if isinstance(this, Side) and isinstance(other, Side):
            mine, theirs = ({id(held) for held, _ in each.changes} for each in (this, other))
            if mine != theirs:
                raise _MoreState(mine | theirs)
            try:
                return join(
                    self._recorder, side, origin, this, other, scope.state.born, not scope.key
                )
            except Unjoinable as problem:
                if scope.key:
                    self._widen(scope.key)
                condition = self._recorder.record.format(side)
                message = f"the two sides of a branch on {condition} return {problem}"
                fix = "return the same structure and types on both sides, or make the axis static"
                raise abort("branch-mismatch", message, origin, fix) from None
        if isinstance(this, Side):
            assert isinstance(other, Failure)
            return self._checked(this, side, origin, other)
        return (
            self._checked(other, opposite(side), origin, this) if isinstance(other, Side) else this
        )

    def _checked(self, good: Side, holds: Condition, origin: Origin, failure: Failure) -> Side:
        """The side that did not fail, with an input check that it is the one taken."""
        error = failure.error
        reason = shorten(f"{type(error).__name__}: {error}", 200)
        on_data = self._shape_env.require(holds, reason, origin, failure.cause)
        if on_data is not True:
            token, calls = self._guards.token, len(self._recorder.log)
            _, before = good.written.get(id(token), (token, token.ref))
            good.written[id(token)] = token, self._guards.guarded(before, on_data, reason)
            good.calls = good.calls + self._recorder.log[calls:]
        return good

    def _resume(self, side: Side, scope: _Scope) -> None:
        """Leave Python's objects and the tensors as the joined side has them."""
        memory = self._memory
        for container, contents in side.changes:
            refill(container, contents)
        for tensor, ref in side.written.values():
            memory.write(tensor, ref)
        for tensor, ref in zip(side.tensors, side.refs):
            if tensor.born > scope.state.born and memory.read(tensor) is not ref:
                memory.become(tensor, memory.wrap(ref))
        if scope.key:
            for tensor in side.ambiguous:
                owner(tensor).on_write = functools.partial(self._widen, scope.key)

    def _widen(self, key: ScopeKey) -> NoReturn:
        """Leave this scope's branches to the next one outwards."""
        self._branching.discard(key)
        self._unjoinable.add(key)
        raise Restart(Reason.WIDER_SCOPE)
