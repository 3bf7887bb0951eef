"""Which inner values of two models mean the same. A shared name such as `gather_1` is no proof."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator

from onnxsmith.ir import Graph, Model, Node, Tensor, Value, dims
from onnxsmith.ir.names import Numbering, module_of, name_values
from onnxsmith.verifier.locate import sources_of

_SMALL = 64  # elements of a constant that is known by its contents
_MOST_UNPAIRED = 400  # values in a region that a fusion may have replaced
_READS_SIZES = ("Shape", "Size")


def align_names(reference: Model, candidate: Model) -> None:
    """Rename the reference's inner values, so that two values share a name only if they pair."""
    name_values(candidate.graph)
    pairs = pair_values(reference.graph, candidate.graph)
    outer = {value.name for value in (*reference.graph.inputs, *reference.graph.outputs)}
    wanted = {twin: value.name for value, twin in pairs.items() if value.name not in outer}
    numbering = Numbering([*outer, *(value.name for value in _made(candidate.graph))])
    for value in _made(reference.graph):
        if value.use_count() and not value.is_graph_output():
            value.name = wanted.get(value) or numbering.fresh(value.name or "value")


def pair_values(reference: Graph, candidate: Graph) -> dict[Value, Value]:
    """For values of `candidate`, the one of `reference` that has the same origin."""
    pairing = _Pairing(reference, candidate)
    # The same computation is proof, so it chooses before any weaker sign does.
    for value in _made(candidate):
        pairing.take(value, pairing.same_computation(value))
    for value in _made(candidate):
        if value not in pairing.twins:
            pairing.take(value, pairing.likely_twins(value))
    return pairing.twins


class _Pairing:
    def __init__(self, reference: Graph, candidate: Graph) -> None:
        inputs = {value.name: value for value in reference.inputs}
        self.twins = {v: inputs[v.name] for v in candidate.inputs if v.name in inputs}
        self._taken = set(self.twins.values())
        self._named = {value.name: value for value in _made(reference) if value.name}
        self._computations: defaultdict[Hashable, list[Value]] = defaultdict(list)
        self._readers: defaultdict[Hashable, list[Value]] = defaultdict(list)
        for value in _made(reference):
            self._computations[_computation(value, {})].append(value)
            self._readers[_operands(value, {})].append(value)
        theirs = _module_results(reference)
        self._results = {
            value: twin
            for key, ours in _module_results(candidate).items()
            if len(ours) == len(theirs[key])
            for value, twin in zip(ours, theirs[key])
        }

    def take(self, value: Value, offers: Iterator[Value]) -> None:
        for twin in offers:
            if twin not in self._taken and _may_be_equal(value, twin):
                self.twins[value] = twin
                self._taken.add(twin)
                return

    def same_computation(self, value: Value) -> Iterator[Value]:
        same = self._computations.get(_computation(value, self.twins), [])
        if len(same) > 1 and (named := self._named.get(value.name or "")) in same:
            yield named
        yield from same

    def likely_twins(self, value: Value) -> Iterator[Value]:
        yield from self.same_computation(value)
        if value in self._results:
            yield self._results[value]
        named = self._named.get(value.name or "")
        if named is not None and (not _is_numbered(value) or self._start_alike(value, named)):
            yield named
        readers = self._readers.get(_operands(value, self.twins), [])
        free = [twin for twin in readers[:_SMALL] if twin not in self._taken]
        if len(free) == 1 and str(free[0].type) == str(value.type):
            yield free[0]

    def _start_alike(self, value: Value, twin: Value) -> bool:
        """Whether both are computed from the same pairs."""
        ours = _nearest(value, self.twins)
        theirs = _nearest(twin, self._taken)
        if ours is None or theirs is None:
            return False
        ours = {self.twins[found] for found in ours}
        if ours and theirs and _producer(value).op_type == _producer(twin).op_type:
            return ours <= theirs or theirs <= ours  # the fault may be an operand made constant
        return ours == theirs


def _made(graph: Graph) -> list[Value]:
    return [value for node in graph for value in node.outputs]


def _producer(value: Value) -> Node:
    node = value.producer()
    assert node is not None
    return node


def _is_numbered(value: Value) -> bool:
    """Whether a name comes from a counter, as `val_7`, `layer/add` and `/Add_output_0` do."""
    name = re.split(r"[/.:]", value.name or "")[-1]
    return name[-1:].isdigit() or name.lower() == _producer(value).op_type.lower()


def _may_be_equal(a: Value, b: Value) -> bool:
    return (a.dtype, a.rank) == (b.dtype, b.rank) and (
        # A wrong size may be the very fault, if the same operator gives it.
        _producer(a).op_type == _producer(b).op_type
        or False not in map(dims.equal, a.shape or (), b.shape or ())
    )


def _computation(value: Value, twins: dict[Value, Value]) -> Hashable:
    node = _producer(value)
    operands = tuple(_operand(source, twins) for source in node.inputs)
    attributes = sorted((name, _contents(held)) for name, held in node.attributes.items())
    return node.op_identifier(), value.index(), operands, tuple(attributes)


def _operand(value: Value | None, twins: dict[Value, Value]) -> Hashable:
    if value is None or (held := value.const_value) is None:
        return value if value is None else twins.get(value, value)
    return _contents(held) if held.size <= _SMALL else (value.name, held.shape)


def _contents(held: object) -> str:
    if isinstance(held, Tensor) and held.size <= _SMALL and held.available:
        return repr((held.dtype, held.numpy().tolist()))
    return repr(held)


def _operands(value: Value, twins: dict[Value, Value]) -> Hashable:
    """The operator and what it reads, without the constants and attributes that may be wrong."""
    node = _producer(value)
    computed = (source for source in sources_of(value) if source.const_value is None)
    return node.op_type, value.index(), tuple(twins.get(source, source) for source in computed)


def _module_results(graph: Graph) -> defaultdict[Hashable, list[Value]]:
    """The values that leave each module, by that module and those that read them."""
    modules = {node: module_of(node) for node in graph.all_nodes()}
    results: defaultdict[Hashable, list[Value]] = defaultdict(list)
    for value in _made(graph):
        own = modules[_producer(value)]
        readers = {modules.get(n) for n in value.consumers() if n.op_type not in _READS_SIZES}
        if own and readers and own not in readers:
            results[own, frozenset(readers), value.dtype, value.rank].append(value)
    return results


def _nearest(value: Value, paired: Container[Value]) -> set[Value] | None:
    """The paired values whose elements reach `value` through no other, unless they are far."""
    found: set[Value] = set()
    seen, waiting = {value}, [value]
    while waiting:
        if len(seen) > _MOST_UNPAIRED:
            return None
        for source in sources_of(waiting.pop()):
            node = source.producer()
            is_size = source.symbolic is not None or (node and node.op_type in _READS_SIZES)
            if source in seen or is_size or source.const_value is not None:
                continue
            seen.add(source)
            if source in paired:
                found.add(source)
            else:
                waiting.append(source)
    return found
