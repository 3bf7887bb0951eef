"""Replacing calls of functions by their bodies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TypeAlias

from onnxsmith._collector import collector_paused
from onnxsmith.diagnostics import GraphError
from onnxsmith.ir import calls
from onnxsmith.ir.attributes import RefAttr
from onnxsmith.ir.cloning import Cloner, clone
from onnxsmith.ir.graph import Function, Graph, Model
from onnxsmith.ir.limits import check_nesting
from onnxsmith.ir.names import Numbering
from onnxsmith.ir.node import Node, Value
from onnxsmith.ir.passes import Pass, PassResult, takes_model

Keep: TypeAlias = Callable[[Function], bool] | Collection[str] | None
Convert: TypeAlias = Callable[[Function, dict[str, int]], None] | None

_PREFIX_LENGTH = 200  # so that names do not grow with the depth of calls
_IDENTITY_OF_ANY_TYPE = 21  # the opset for a model that imports none


@takes_model
def inline(model: Model, *, keep: Keep = None, convert: Convert = None) -> Model:
    """Replace every call of a model's own function by its body. See `InlinePass`."""
    return InlinePass(keep=keep, convert=convert).call(model).model


class InlinePass(Pass):
    """Inlines calls, and removes the definitions. `counts` has the calls per function identifier.

    `keep` is a test, or names, of functions that stay. `convert(function, opset_imports)` rewrites
    a copy of a function in place for other opset versions; without it, they must be the same.
    """

    def __init__(self, *, keep: Keep = None, convert: Convert = None) -> None:
        if callable(keep):
            self.keep = keep
        else:
            names = {keep} if isinstance(keep, str) else keep or ()
            self.keep = lambda function: function.name in names
        self.convert = convert

    def call(self, model: Model) -> PassResult:
        kept = {key: function for key, function in model.functions.items() if self.keep(function)}
        others = {key: function for key, function in model.functions.items() if key not in kept}
        if not others:
            return PassResult(model, False)
        counts: Counter[tuple[str, str, str]] = Counter()
        with collector_paused():
            hosts: list[Model | Function] = [model, *kept.values()]
            inliners = [_Inliner(host, others, model, self.convert) for host in hosts]
            for inliner in inliners:
                inliner.run(counts)
        graphs = [graph for inliner in inliners for graph in inliner.graphs]
        needed = {*kept.values(), *(calls.reachable(graphs, others) if kept else ())}
        model.functions = {k: f for k, f in model.functions.items() if f in needed}
        _tidy_imports(model, {domain for domain, _, _ in others})
        removed = len(model.functions) < len(kept) + len(others)
        return PassResult(model, bool(counts) or removed, dict(counts))


def instantiate(
    function: Function,
    inputs: Sequence[Value | None],
    attributes: Mapping[str, object] | None = None,
    outputs: Sequence[Value] = (),
    constants: dict[Value, Value | None] | None = None,
) -> tuple[list[Node], list[Value | None]]:
    """The nodes of one call of `function`, in no graph yet, and the values that it returns.

    The nodes produce `outputs` themselves where they can. Calls that are given the same
    `constants` dict share their copies of the function's constants.
    """
    body = function.graph
    calls.check_arity(function, len(inputs), len(outputs))
    given = {name: value for name, value in (attributes or {}).items() if value is not None}
    cloner = _CallCloner(function.attributes | given, constants)
    cloner.values.update(zip(body.inputs, [*inputs, *[None] * len(body.inputs)]))
    for formal, actual in zip(body.outputs, outputs):
        if actual.name != "" or actual.use_count():
            cloner.call_outputs.setdefault(formal, actual)
    return cloner.nodes(body.nodes()), [cloner.value(value) for value in body.outputs]


class _CallCloner(Cloner):
    def __init__(
        self, bindings: Mapping[str, object], constants: dict[Value, Value | None] | None
    ) -> None:
        super().__init__(constants, bindings)
        self.call_outputs: dict[Value, Value] = {}
        self._constants = {} if constants is None else constants

    def define(self, value: Value) -> Value:
        if value._producer is not None and value in self.call_outputs:
            made = self.values[value] = self.call_outputs[value]
            if value.doc_string and not made.doc_string:
                made.doc_string = value.doc_string
            return made
        made = super().define(value)
        if value._producer is None and value.const_value is not None:
            self._constants[value] = made
        elif made.shape:  # a function's names for sizes mean something else in each call
            made.shape = tuple(dim if isinstance(dim, int) else None for dim in made.shape)
        if made.const_value is None:
            made.symbolic = None
        return made


class _Inliner:
    """Inlines into the main graph or a kept function. Making one only checks the calls."""

    def __init__(
        self, host: Model | Function, functions: calls.Functions, model: Model, convert: Convert
    ) -> None:
        self.host = host
        self.graphs = [host.graph] if isinstance(host, Model) else list(calls.graphs_of(host))
        used = calls.reachable(self.graphs, functions)
        calls.check_expansion(self.graphs, used)
        self._opsets: dict[str, int] = {}
        for function in used:
            for domain, version in function.opset_imports.items():
                self._opsets[domain] = max(version, self._opsets.get(domain, 0))
        self._opsets = host.opset_imports | (self._opsets | host.opset_imports)
        self._bodies = {f.identifier(): self._in_host_opsets(f, model, convert) for f in used}
        self._constants: dict[Function, dict[Value, Value | None]] = {}
        self._values = Numbering()
        self._nodes = Numbering()

    def _in_host_opsets(self, function: Function, model: Model, convert: Convert) -> Function:
        domains = {
            node.domain
            for graph in calls.graphs_of(function)
            for node in graph.all_nodes()
            if node.op_identifier() not in model.functions
        }
        for domain, version in function.opset_imports.items():
            if domain in domains and version != self._opsets[domain]:
                if convert is None:
                    raise GraphError(
                        "cannot-inline",
                        f"{function.name} uses version {version} of the opset "
                        f"{domain or 'ai.onnx'}, and its caller version {self._opsets[domain]}",
                        fix="use onnxsmith.inline, which converts between versions",
                    )
                converted = clone(function)
                convert(converted, self._opsets)
                return converted
        return function

    def run(self, counts: Counter[tuple[str, str, str]]) -> None:
        if not self._bodies:
            return
        self.host.opset_imports.update(self._opsets)
        for graph in (inner for outer in self.graphs for inner in outer.all_graphs()):
            nodes = graph.nodes()
            self._values.taken.update(v.name for v in (*graph.inputs, *graph.initializers))
            self._values.taken.update(value.name for node in nodes for value in node.outputs)
            self._nodes.taken.update(node.name for node in nodes)
        for graph in self.graphs:
            self._expand(graph, counts, 0)

    def _expand(self, graph: Graph, counts: Counter[tuple[str, str, str]], depth: int) -> None:
        check_nesting(depth)
        waiting = graph.nodes()[::-1]
        while waiting:
            node = waiting.pop()
            identifier = node.op_identifier()
            if identifier in self._bodies and not self._needs_default(node):
                waiting += reversed(self._replace(graph, node))
                counts[identifier] += 1
            else:
                for subgraph in node.subgraphs:
                    self._expand(subgraph, counts, depth + 1)

    def _needs_default(self, call: Node) -> bool:
        """Whether a kept function forwards an attribute that may be absent to one with a default.

        The inlined body could not fall back on that default, so such a call stays.
        """
        if isinstance(self.host, Model):
            return False
        own = self.host.attributes
        defaults = self._bodies[call.op_identifier()].attributes
        return any(
            isinstance(value, RefAttr)
            and own.get(value.name) is None
            and defaults.get(name) is not None
            for name, value in call.attributes.items()
        )

    def _replace(self, graph: Graph, call: Node) -> list[Node]:
        # The call's own output values move to the body's nodes, so their readers need no edit.
        function = self._bodies[call.op_identifier()]
        outputs = call.outputs
        constants = self._constants.setdefault(function, {})
        nodes, results = instantiate(function, call.inputs, call.attributes, outputs, constants)
        for output, result in zip(outputs, results):
            if output is not result and output.use_count():
                if result is None:
                    message = f"{function.name} returns an input that a call omits"
                    raise GraphError("cannot-inline", message, node=call)
                nodes.append(Node("", "Identity", [result], outputs=[output]))
                self.host.opset_imports.setdefault("", _IDENTITY_OF_ANY_TYPE)
        self._label(nodes, call, set(outputs))
        graph.insert_before(call, *nodes)
        call.outputs = ()
        graph.remove(call)
        return nodes

    def _label(self, nodes: list[Node], call: Node, named: set[Value]) -> None:
        for node in nodes:
            for value in node.outputs:
                if value.name and value not in named:
                    value.name = self._values.fresh(value.name)
            if call.name:
                node.name = f"{call.name[-_PREFIX_LENGTH:]}/{node.name or node.op_type}"
            if node.name:
                node.name = self._nodes.fresh(node.name)
            node.origin = node.origin or call.origin
            if call._notes:
                for key, text in call._notes.get("metadata_props", {}).items():
                    node.metadata_props.setdefault(key, text)
                node.doc_string = node.doc_string or call.doc_string
            for subgraph in node.subgraphs:
                for value in (*subgraph.inputs, *subgraph.initializers):
                    value.name = value.name and self._values.fresh(value.name)
                self._label(subgraph.nodes(), call, named)


def _tidy_imports(model: Model, domains: set[str]) -> None:
    """Drop the imports of those of `domains` that only the removed functions needed."""
    in_use = {""} | {domain for domain, _, _ in model.functions}
    hosts: list[Model | Function] = [*model.functions.values(), model]
    for host in hosts:
        graphs = [host.graph] if isinstance(host, Model) else calls.graphs_of(host)
        in_use.update(node.domain for graph in graphs for node in graph.all_nodes())
    for host in hosts:
        for domain in domains - in_use:
            host.opset_imports.pop(domain, None)
