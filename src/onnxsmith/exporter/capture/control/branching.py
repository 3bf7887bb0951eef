"""Following both sides of each Python branch on a size or a value.

A scope is a stretch of the model that can be run again: a statement of a rewritten function, the
call of a module, the body of a loop, or the whole model. The innermost scope around a branch is run
once for each way through it, and the results are joined as it ends, so branches in different scopes
do not multiply. Where they cannot be joined, the next scope outwards takes that role.
"""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from types import FunctionType
from typing import NoReturn, TypeAlias, TypeVar

from onnxsmith.diagnostics import shorten
from onnxsmith.exporter.capture.control.failures import Failure, cause_of
from onnxsmith.exporter.capture.control.folding import Folding, has_uneven_lists
from onnxsmith.exporter.capture.control.joining import Join, Unjoinable
from onnxsmith.exporter.capture.control.list_origins import ListOrigins
from onnxsmith.exporter.capture.control.path_state import PathState
from onnxsmith.exporter.capture.control.rewriting import Asker, Rewrites, askers
from onnxsmith.exporter.capture.control.sequences import Sequences
from onnxsmith.exporter.capture.control.sides import Live, Side, with_placeholders
from onnxsmith.exporter.capture.control.snapshot import Snapshot, refill
from onnxsmith.exporter.capture.control.structures import Mismatch, described, leaves_of, outline
from onnxsmith.exporter.capture.data_guards import DataGuards
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.origins import abort
from onnxsmith.exporter.capture.python.builtin_patches import BuiltinPatches
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.capture.signals import Reason, Restart
from onnxsmith.exporter.proxies.numbers import from_torch
from onnxsmith.exporter.proxies.tensors import Traced
from onnxsmith.exporter.torch_internals import call_module, has_hooks, torch
from onnxsmith.exporter.trace.checks import Cause
from onnxsmith.exporter.trace.entries import If
from onnxsmith.ir import Origin
from onnxsmith.sizes.scalars import Condition, opposite

MOST_DECISIONS = 40  # in one run of one scope
MOST_PATHS = 128  # through one scope
# Past these, the functions that branch in a scope are rewritten, so that each statement is one.
_FEW_DECISIONS, _FEW_PATHS = 6, 12
# Once so many statements of one kind branch in a function, the others are expected to as well.
_FEW_SITES = 3

Result = TypeVar("Result")
Site: TypeAlias = tuple[str, int]  # a function and a kind of statement, and a number within it
# Names a scope from one run to the next. For the call of a module, it is the module's class.
ScopeKey: TypeAlias = type | tuple[Hashable, int]
Decision: TypeAlias = tuple[Condition, Origin]  # the side that is taken, and the branch's line


class _RunAgain(BaseException):
    """Something was learnt that changes how each way through the innermost scope is to run."""


@dataclass
class _Scope:
    key: ScopeKey | None  # None for the model itself and for bodies, which no scope can replace
    loop: Hashable  # names the loop whose body this is, if Python goes on from its results
    depth: int  # how many candidates were open at its start
    state: PathState
    folding: Folding
    decisions: list[Decision] = field(default_factory=list)
    forced: list[Condition] = field(default_factory=list)  # sides that this run is to take
    askers: dict[int, Asker] = field(default_factory=dict)  # the functions that branch in it
    paths: int = 0

    @property
    def is_last(self) -> bool:
        """Whether only its result matters, and no Python code sees what it has changed."""
        return not (self.key or self.loop)


class Branches:
    def __init__(
        self,
        recorder: Recorder,
        memory: Memory,
        guards: DataGuards,
        builtins: BuiltinPatches,
        rewrites: Rewrites,
    ) -> None:
        self._recorder, self._memory, self._guards = recorder, memory, guards
        self._shape_env, self._origins = recorder.shape_env, recorder.origins
        self._builtins, self.rewrites = builtins, rewrites
        self.sequences = Sequences(recorder, memory)
        self.lists = ListOrigins(rewrites, recorder.handlers)
        self.asked: set[Condition] = set()  # that Python took as a plain bool
        self.gave_symbolic_bool = False
        self._candidates: list[ScopeKey] = []  # that are running, and could be made scopes
        self._scopes: list[_Scope] = []
        self._branching: set[ScopeKey] = set()
        self._sites: Counter[Hashable] = Counter()  # that branch, by their function and kind
        self._unjoinable: set[ScopeKey] = set()
        self._renumbered: set[ScopeKey] = set()  # whose sides' Python numbers became symbolic ones
        self._has_uneven_lists = False  # whose lengths differ by side
        self._folds_lists = False  # those, outside loops too
        self._by_class: dict[type, Snapshot] = {}
        self.snapshot = Snapshot([])  # of the whole model

    def snapshot_of(self, roots: Iterable[object]) -> Snapshot:
        return Snapshot(roots, self._by_class)

    def watch(self, state: Iterable[object]) -> None:
        """Put back, with the model's state, some that was only found while it ran."""
        self.snapshot.add(state)

    def call_module(
        self, module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        key, run = type(module), functools.partial(call_module, module, *args, **kwargs)
        if self.is_scope(key) and has_hooks(module):  # a hook may change what no snapshot sees
            self._widen(key)
        is_model = self._origins.module_paths.get(id(module)) == ""
        self._origins.modules.append(module)
        try:
            if is_model and not self.is_scope(key):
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
            return self.explore(run, state, key) if self.is_scope(key) else run()
        finally:
            self._candidates.pop()

    @property
    def open_branches(self) -> int:
        return len(self._shape_env.path.sides)

    def is_scope(self, key: ScopeKey) -> bool:
        if key in self._unjoinable:
            return False
        return key in self._branching or (type(key) is tuple and self._sites[key[0]] >= _FEW_SITES)

    def run_again(self) -> NoReturn:
        """Start the innermost scope again, after something was learnt of a statement in it."""
        raise Restart(Reason.NEW_SCOPE) if self._scopes[-1].is_last else _RunAgain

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
                if not isinstance(key, tuple):
                    raise Restart(Reason.NEW_SCOPE)
                self._sites[key[0]] += 1
                self.run_again()
        running = askers(sys._getframe(1), until=Branches._run_once.__code__)
        scope.askers |= {id(code): (code, namespace) for code, namespace in running}
        if len(scope.decisions) >= _FEW_DECISIONS:
            self._lessen_paths(scope)
        if len(scope.decisions) == MOST_DECISIONS:
            self._too_many(f"more than {MOST_DECISIONS} branches in a row", self._origins.here())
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
            if scope.loop and tensor.born < scope.state.born:
                message = "the body of a loop changes the shape of an earlier tensor in place"
                raise self._origins.error("unsupported-write", message)

    def with_plain_bools(self, variables: Live) -> Live:
        """Only a plain bool can be `True`, so a model that has an `is` gets those, by a branch."""
        for name, value in variables.items():
            if name in variables.tested or torch.SymBool not in map(type, leaves_of(value)):
                continue
            self.gave_symbolic_bool |= not self._builtins.tests_identity
            if self._builtins.tests_identity and not isinstance(value, torch.SymBool):
                message = f"a loop changes a bool in {name}, and the model tests objects with `is`"
                raise self._origins.error("loop-state", message, "keep it in a variable of its own")
            variables[name] = bool(value) if self._builtins.tests_identity else value
        return variables

    def require_traced(self, items: object) -> None:
        try:
            self.lists.require_traced(items, "that is extended")
        except Mismatch as mismatch:
            raise self._origins.error("loop-state", str(mismatch)) from None

    def keep_numbers_plain(self) -> bool:
        """Give up the scopes whose joins made numbers symbolic. Returns whether there were any."""
        keys, self._renumbered = self._renumbered, set()
        self._unjoinable |= keys
        return bool(keys)

    def forget_failed_joins(self) -> None:
        self._unjoinable.clear()
        self._renumbered.clear()

    def join_later(self) -> None:
        """Leave all branches to the next scopes outwards. Returns only if there are none."""
        if self._branching - self._unjoinable:
            self._unjoinable |= self._branching
            self._sites.clear()
            raise Restart(Reason.WIDER_SCOPE)

    def explore_body(
        self, run: Callable[[], Result], roots: Iterable[object], loop: Hashable
    ) -> Result:
        """One trip of a loop. Raises `Mismatch` if its ways cannot be joined."""
        return self.explore(run, roots, loop=loop)

    def explore(
        self,
        run: Callable[[], Result],
        roots: Iterable[object] = (),
        key: ScopeKey | None = None,
        loop: Hashable = None,
    ) -> Result:
        """Call `run` once for each way through it, and return one result that stands for all.

        What `roots` reach is put back between the runs. Changes to it are kept only with a `key`
        or a `loop`.
        """
        born = self._memory.now()
        snapshot = self.snapshot_of(roots) if self._scopes else self._model_snapshot(roots)
        if key and not snapshot.is_whole:
            self._unjoinable.add(key)
            return run()
        state = PathState(self._recorder, self._memory, snapshot, born)
        folding = Folding(self._shape_env, self.sequences, self.lists)
        self._scopes.append(scope := _Scope(key, loop, len(self._candidates), state, folding))
        try:
            outcome = self._follow_all(run, scope)
        finally:
            self._scopes.pop()
            state.close()
        if isinstance(outcome, Failure):
            raise outcome.error
        self._resume(outcome, scope)
        return outcome.result

    def _model_snapshot(self, roots: Iterable[object]) -> Snapshot:
        self.snapshot.add(roots)
        self.snapshot.watched.clear()
        self._builtins.prepare_functions(self.snapshot.reached(FunctionType))
        return self.snapshot

    def _follow_all(self, run: Callable[[], object], scope: _Scope) -> Side | Failure:
        while True:  # ends, as what is learnt only grows
            try:
                return self._follow(run, scope, [])
            except _RunAgain:
                scope.state.discard()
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
            if scope.paths >= _FEW_PATHS:
                self._lessen_paths(scope)
            if scope.paths == MOST_PATHS:
                self._too_many(f"more than {MOST_PATHS} ways through branches", origin)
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
            result = scope.folding.applied(result)
            changes = state.restore_python()
            changes = [] if scope.is_last else changes
            structure, found, numbers = state.snapshot.describe(changes, result)
            tensors = [memory.stand_in(tensor) for tensor in found]
            refs = [memory.read(tensor) for tensor in tensors]
        except Exception as error:
            if scope.decisions and not scope.is_last and self._is_caught(error):
                self._fail(scope, "caught-error", "one side of a branch raises, and that is caught")
            cause = cause_of(error, self._recorder.rejections.get(error))
            if cause is None and not self._shape_env.has_witness():
                cause = Cause.EXPORT
            if not scope.decisions or self._shape_env.on_example() or cause is None:
                changes = None if scope.decisions or scope.is_last else []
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
            return self._join(side, origin, this, other, scope)
        if isinstance(this, Side):
            assert isinstance(other, Failure)
            return self._checked(this, side, origin, other)
        return (
            self._checked(other, opposite(side), origin, this) if isinstance(other, Side) else this
        )

    def _join(
        self, side: Condition, origin: Origin, this: Side, other: Side, scope: _Scope
    ) -> Side:
        recorder, memory, snapshot = self._recorder, self._memory, scope.state.snapshot
        mine, theirs = ({id(held) for held, _ in each.changes} for each in (this, other))
        if mine != theirs:  # each side must describe all the containers that either changes
            snapshot.watched |= mine | theirs
            raise _RunAgain
        start, may_fold = len(recorder.log), self._folds_lists or any(s.loop for s in self._scopes)
        may_fold &= self.rewrites.is_enabled
        try:
            self._has_uneven_lists |= has_uneven_lists(this, other)
            if may_fold and not scope.is_last and scope.folding.learn(this, other):
                raise _RunAgain
            this, other = with_placeholders(recorder, memory, snapshot, this, other)
            if this.structure == other.structure:
                self._check_numbers(this, other, scope)
            join = Join(recorder, memory, snapshot, scope.state.born, scope.is_last)
            joined = join.of(side, origin, this, other)
        except (Unjoinable, Mismatch) as problem:
            if scope.key:
                self._widen(scope.key)
            if scope.loop:
                raise _mismatch_of(this, other, problem) from None
            condition = recorder.record.format(side)
            message = f"the two sides of a branch on {condition} return {problem}"
            fix = "return the same structure and types on both sides, or make the axis static"
            raise abort("branch-mismatch", message, origin, fix) from None
        if any(isinstance(entry, If) for entry in recorder.log[start:]):
            self.rewrites.restart_with(scope.askers.values())  # so that it holds only what differs
        return joined

    def _check_numbers(self, this: Side, other: Side, scope: _Scope) -> None:
        """Python's numbers that differ by side become symbolic, which the model may notice."""
        differing = [a for a, b in zip(this.numbers, other.numbers) if a != b]
        flags = 0
        if isinstance(mine := this.result, Live):
            pairs = ((mine[name], other.result[name]) for name in mine.tested & mine.keys())
            bools = (pair for pair in pairs if isinstance(pair[0], bool | torch.SymBool))
            flags = sum(from_torch(a) != from_torch(b) for a, b in bools)
        if scope.key and len(differing) > flags:
            self._renumbered.add(scope.key)
        if scope.key and sum(isinstance(x, bool | Condition) for x in differing) > flags:
            if self._builtins.tests_identity:
                raise Unjoinable("different bools")
            self.gave_symbolic_bool = True

    def _is_caught(self, error: Exception) -> bool:
        handlers = self._recorder.handlers
        trying = handlers.around(sys._getframe())
        return any(handlers.catches(frame, (type(error),)) for frame in trying)

    def _fail(self, scope: _Scope, code: str, message: str) -> NoReturn:
        if scope.key:
            self._widen(scope.key)
        raise self._origins.error(code, f"in the body of a loop, {message}")

    def _lessen_paths(self, scope: _Scope) -> None:
        """Trace again in a way that joins more branches where they end, if there is one."""
        self.rewrites.restart_with(scope.askers.values())
        if self.rewrites.is_in_use and self._has_uneven_lists and not self._folds_lists:
            self._folds_lists = True
            self.forget_failed_joins()
            raise Restart(Reason.GROWING_LIST)

    def _too_many(self, what: str, origin: Origin) -> NoReturn:
        message = f"there are {what} that cannot be joined where they end"
        fix = (
            "leave each variable with one type after an `if`, in a function that has a source file"
        )
        raise abort("too-many-branches", message, origin, fix)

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
        marker, aliases = scope.key or (scope.loop, "branch"), memory.possible_aliases
        if side.aliases and not scope.is_last and marker in aliases.exact:
            message = "a tensor is written to that shares its memory on one side of a branch only"
            self._fail(scope, "unsupported-write", message)
        for source, copy in () if scope.is_last else side.aliases:
            aliases.link(source, copy, marker)

    def _widen(self, key: ScopeKey) -> NoReturn:
        """Leave this scope's branches to the next one outwards."""
        self._unjoinable.add(key)
        raise Restart(Reason.WIDER_SCOPE)


def _mismatch_of(this: Side, other: Side, problem: Exception) -> Mismatch:
    """Why the ways through a trip cannot be joined, with the variable that is to blame."""
    mismatch = Mismatch(f"the sides of a branch in it leave {problem}")
    for name, mine in this.result.items():
        if outline(theirs := other.result.get(name, mine)) != outline(mine):
            mismatch = Mismatch(f"{name} is {described(mine)} or {described(theirs)}, by a branch")
            mismatch.variable = name
            break
    mismatch.is_after_the_first_trip = True
    return mismatch
