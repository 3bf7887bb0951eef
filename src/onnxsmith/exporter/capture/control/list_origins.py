"""Which of the model's lists must be `TracedList`s, since loops or branches change their length."""

from __future__ import annotations

import sys
from collections.abc import Hashable

from onnxsmith.exporter.capture.control.rewriting import Rewrites, askers
from onnxsmith.exporter.capture.control.structures import Mismatch
from onnxsmith.exporter.capture.python.handlers import Handlers
from onnxsmith.exporter.capture.signals import Reason, Restart
from onnxsmith.exporter.proxies.lists import TracedList


class ListOrigins:
    """A list cannot change its class, so the place that made it has to make another next time."""

    def __init__(self, rewrites: Rewrites, handlers: Handlers) -> None:
        self._rewrites, self._handlers = rewrites, handlers
        self._made: dict[int, tuple[object, Hashable]] = {}
        self._traced: set[Hashable] = set()
        self.filled_once: set[Hashable] = set()  # loops whose first trip is to be traced apart

    def start_over(self) -> None:
        self._made.clear()

    def new_list(self, made: object, site: Hashable) -> object:
        if type(made) is not list:
            return made
        if site in self._traced:
            return TracedList(made)
        self._made[id(made)] = made, site
        return made

    def require_traced(self, items: object, name: str) -> None:
        if type(items) is TracedList:
            return
        if id(items) in self._made:
            self._traced.add(self._made[id(items)][1])
            raise Restart(Reason.GROWING_LIST)
        self._rewrites.restart_with(askers(sys._getframe(), self._handlers.outermost))
        raise Mismatch(f"the list {name} changes its length, and no running function has made it")
