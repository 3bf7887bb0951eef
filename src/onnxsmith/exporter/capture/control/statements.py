"""Running the statements of a rewritten function: each is a scope, and a loop may be recorded."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NoReturn, TypeAlias

from onnxsmith.exporter.capture.control.branching import Branches, Site
from onnxsmith.exporter.capture.control.iteration import Generator, Items, Iteration
from onnxsmith.exporter.capture.control.loops import Flag, Loops
from onnxsmith.exporter.capture.control.sides import Live
from onnxsmith.exporter.capture.control.yielding import Watch
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.origins import Origins
from onnxsmith.exporter.capture.signals import Abort, Reason, Restart
from onnxsmith.exporter.proxies.numbers import Size, from_torch
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.language.source import Cells
from onnxsmith.language.statements import Scope, ScopeFields
from onnxsmith.sizes.scalars import leaves

# A script's scope, what is needed even after a `return`, the flags, and the site.
Fields: TypeAlias = tuple[ScopeFields, tuple[str, ...], tuple[str, ...], Site]

MOST_UNROLLED = 4  # trips of a static loop that may be left early
_GOING = "whether to go on"


class _Statement:
    """One run of a statement. Its `blocks` share their variables with the function."""

    def __init__(self, fields: Fields, *blocks: Callable[..., object]) -> None:
        scope, self._lasting, tested, self.site = fields
        self.scope, self.blocks, self.tested = Scope(*scope), blocks, (*tested, _GOING)
        self.cells = Cells(self.scope.assigned, *blocks)

    @property
    def looping(self) -> Flag:
        flag = self.cells.read().get(self.scope.looping, True)
        assert isinstance(flag, bool | torch.SymBool)
        return flag

    def needed(self, values: dict[str, object]) -> Iterable[str]:
        return {*self.scope.needed(values), *self._lasting, self.scope.running, self.scope.looping}

    def carried(self, values: dict[str, object]) -> Iterable[str]:
        return {*self.scope.live_after, *self._lasting}

    def between_trips(self, values: dict[str, object]) -> Iterable[str]:
        return {*self.carried(values), self.scope.looping}

    def live(self, names: Callable[[dict[str, object]], Iterable[str]]) -> Live:
        values = self.cells.read()
        wanted = set(names(values))
        return Live({name: x for name, x in values.items() if name in wanted}, self.tested)

    def part(self, name: str) -> Site:
        return f"{self.site[0]} {name}", self.site[1]


class Statements:
    def __init__(
        self,
        origins: Origins,
        memory: Memory,
        branches: Branches,
        loops: Loops,
        iteration: Iteration,
    ) -> None:
        self._origins, self.branches, self._loops = origins, branches, loops
        self._memory, self.iteration = memory, iteration
        self._rolled: set[Site] = set()  # loops that are recorded from their first trip on
        self._unrolled: set[Site] = set()  # where that has failed
        self._static_indices: list[set[object]] = []  # of the rolled loops that are running

    def statement(self, block: Callable[[], None], fields: Fields) -> None:
        if self.branches.is_scope(site := fields[-1]):
            statement = _Statement(fields, block)
            self._scoped(statement, site, block, statement.needed)
        else:
            self.branches.run_scope(site, block, ())

    def for_each(
        self, iterable: Iterable[object], body: Callable[[object], None], fields: Fields
    ) -> None:
        statement, items = _Statement(fields, body), self.iteration.items_of(iterable)
        if items is None and isinstance(iterable, Generator) and not iterable.is_nested:
            source = self.iteration.items_of(iterable.source)
            if source and self.iteration.is_dynamic(source):
                return self._filtered_loop(statement, source, iterable.step, body)
        can_roll = items is not None and items.is_uniform and statement.site not in self._unrolled
        if items and self.iteration.is_dynamic(items):
            return self._for_loop(statement, items, body)

        def rollable() -> Items | None:
            """A table's numbers stay plain, unless the trips over it do not join."""
            if statement.site in self._unrolled:
                return None
            return items if can_roll else self.iteration.rows_of(iterable)

        if statement.site in self._rolled and (rows := rollable()):
            with self._or_unrolled(statement.site):
                return self._for_loop(statement, rows, body, is_static=True)

        def trip(item: object) -> None:
            if statement.looping:
                body(item)
            else:
                statement.cells.write(statement.cells.read() | {statement.scope.looping: False})

        crowded = self.branches.open_branches + MOST_UNROLLED
        for number, item in enumerate(iterable, 1):
            site, roots = statement.part("trip"), [item]
            self._scoped(statement, site, lambda: trip(item), statement.between_trips, roots)  # noqa: B023
            if self.branches.open_branches > crowded and rollable():  # its trips do not join
                self._roll(statement.site)
            if isinstance(looping := statement.looping, torch.SymBool) and items:
                left = None if items.length is None else items.length - number
                if can_roll and (left is None or left > MOST_UNROLLED):
                    self._roll(statement.site)
                if left is not None:
                    continue  # each further trip is a branch
            if not looping:
                break
        return None

    def repeat(self, test: Callable[[], bool], body: Callable[[], None], fields: Fields) -> None:
        statement = _Statement(fields, test, body)
        site = statement.site

        def goes_on() -> Flag:
            def ask() -> bool:
                return bool(statement.looping) and test()

            return self._scoped(statement, statement.part("test"), ask, statement.between_trips)

        def trip(index: Size) -> Flag:
            self._scoped(statement, statement.part("trip"), body, statement.between_trips)
            return goes_on()

        going, trips = goes_on(), 0
        if going is True and site in self._rolled - self._unrolled:
            with self._or_unrolled(site):
                return self._loop(statement, trip, None, going)
        crowded = self.branches.open_branches + MOST_UNROLLED
        while going is True:
            going, trips = trip(trips), trips + 1
            if site not in self._unrolled and self.branches.open_branches > crowded:
                self._roll(site)
        if going is False:
            return None
        if trips == 1 and site not in self._unrolled:  # as in `while True`
            self._roll(site)
        return self._loop(statement, trip, None, going)

    def watch(self, roots: Iterable[object]) -> Watch:
        return Watch(self._origins, self._memory, self.branches, roots)

    def check_index(self, index: object) -> None:
        """A static loop whose index picks Python objects is better left unrolled."""
        symbols = set(leaves(from_torch(index)))
        if any(symbols & each for each in self._static_indices):
            raise self._origins.error("frozen-size", "the index of a loop picks from a list")

    def _roll(self, site: Site) -> NoReturn:
        self._rolled.add(site)
        self.branches.run_again()

    def _scoped(
        self,
        statement: _Statement,
        site: Site,
        run: Callable[[], Flag | None],
        names: Callable[[dict[str, object]], Iterable[str]],
        roots: Iterable[object] = (),
    ) -> Flag:
        """Run a part of the statement, and join its branches. Returns what `run` does."""
        if not self.branches.is_scope(site):
            return self._flag(self.branches.run_scope(site, run, ()))
        cells, before = statement.cells, statement.cells.read()

        def way() -> Live:
            cells.write(before)
            going = run()
            live = statement.live(names)
            cells.write(before)
            live[_GOING] = going
            return live

        after = self.branches.run_scope(site, way, [*statement.blocks, *roots])
        cells.write(after)
        return self._flag(after[_GOING])

    @staticmethod
    def _flag(value: object) -> Flag:
        return value if isinstance(value, bool | torch.SymBool) else True

    @contextmanager
    def _or_unrolled(self, site: Site) -> Iterator[None]:
        try:
            yield
        except (Abort, Exception):
            self._unrolled.add(site)
            raise Restart(Reason.UNROLLED_LOOP) from None

    def _for_loop(
        self,
        statement: _Statement,
        items: Items,
        body: Callable[[object], None],
        is_static: bool = False,
    ) -> None:
        def trip(index: Size) -> Flag:
            self._static_indices.append(set(leaves(from_torch(index)) if is_static else ()))
            try:
                body(items.item(index))
            finally:
                self._static_indices.pop()
            for check in items.checks:
                check()
            return statement.looping

        self._loop(statement, trip, items.length, True, items.roots)

    def _filtered_loop(
        self,
        statement: _Statement,
        source: Items,
        step: Callable[[object], Iterator[object]],
        body: Callable[[object], None],
    ) -> None:
        def if_it_passes(item: object) -> None:
            for element in step(item):
                body(element)

        self._for_loop(statement, replace(source, roots=(*source.roots, step)), if_it_passes)

    def _loop(
        self,
        statement: _Statement,
        trip: Callable[[Size], Flag],
        trip_count: Size | None,
        condition: Flag,
        roots: Iterable[object] = (),
    ) -> None:
        cells, before = statement.cells, statement.cells.read()

        def body(index: Size, variables: dict[str, object]) -> tuple[Flag, Live]:
            cells.write(variables | {statement.scope.looping: True})
            going = trip(index)
            live = statement.live(statement.carried)
            cells.write(before)
            return going, live

        after = self._loops.run(
            body,
            statement.live(statement.carried),
            trip_count=trip_count,
            condition=condition,
            roots=[*statement.blocks, *roots],
            tested=statement.tested,
            key=statement.site,
        )
        cells.write(after)
