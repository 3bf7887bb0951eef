"""Applying rules until none applies."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from typing import Any

from onnxsmith import diagnostics, ir, ops
from onnxsmith.diagnostics import BuildError, RewriteError
from onnxsmith.ir import Graph, Model, Node, Origin, Value, dims
from onnxsmith.rewriter.building import ReplacementBuilder
from onnxsmith.rewriter.match import Match
from onnxsmith.rewriter.matching import Matcher, has_references
from onnxsmith.rewriter.patterns import Call, Form
from onnxsmith.rewriter.rules import Rule
from onnxsmith.rewriter.worklist import Worklist, inherit_facts

# A node is one generation younger than the oldest that its rewrite removed. Only a loop gets far.
_MOST_GENERATIONS = 300


class Rewriter:
    """Applies `rules`, the earlier ones first, to models whose shapes are inferred.

    It stops after `limit` rewrites, counted over all its runs. `count` says how many there were,
    `fired` how many by each rule, and `last_rule` and `last_origin` whose the last was and where.
    `strict` is the builder's.
    """

    def __init__(
        self, rules: Iterable[Rule], *, limit: int | None = None, strict: bool = True
    ) -> None:
        self.rules = [rules] if isinstance(rules, Rule) else list(rules)
        for item in self.rules:
            if not isinstance(item, Rule):
                raise RewriteError("bad-rule", f"{item!r} is not a rule", fix="decorate it: @rule")
        self.limit, self.strict, self.count = limit, strict, 0
        self.fired: Counter[str] = Counter()
        self.last_rule: str | None = None
        self.last_origin: Origin | None = None

    def run(self, model: Model) -> int:
        """Rewrite the graph, its subgraphs and the functions. Returns the number of rewrites."""
        before, functions = self.count, list(model.functions.values())
        Run(self, model, model.graph, model.opset_imports).to_fixed_point()
        for function in functions:
            Run(self, model, function.graph, function.opset_imports).to_fixed_point()
            for domain, version in function.opset_imports.items() if self.count > before else ():
                model.opset_imports.setdefault(domain, version)
        return self.count - before

    def tally(self, name: str, origin: Origin | None = None) -> None:
        """Count one rewrite by the rule or pass `name`."""
        self.count += 1
        self.fired[name] += 1
        self.last_rule, self.last_origin = name, origin
        diagnostics.count("rules", name)


@ir.takes_model
def rewrite(model: Model, rules: Iterable[Rule], *, limit: int | None = None) -> Model:
    """Apply `rules` until none applies, or `limit` times, in subgraphs and functions too."""
    rewriter = Rewriter(rules, limit=limit)
    ops.infer_shapes(model)
    rewriter.run(model)
    return model


class Run:
    """A rewriter at work on the main graph or on one function."""

    def __init__(
        self, rewriter: Rewriter, model: Model, graph: Graph, opset_imports: dict[str, int]
    ) -> None:
        self.rewriter, self.model, self.opset_imports = rewriter, model, opset_imports
        self.rules = [rule for rule in rewriter.rules if rule.since <= opset_imports.get("", 0)]
        reach = max([2, *(form.depth for rule in self.rules for form in rule.forms)])
        self.matcher, self.worklist = Matcher(opset_imports), Worklist(graph, opset_imports, reach)
        self._index: dict[tuple[str, str], list[tuple[Rule, Form | None]]] = {}
        self._builders: dict[Graph, ReplacementBuilder] = {}
        self._states: dict[Rule, dict[Any, Any]] = defaultdict(dict)
        self._generations: dict[Node, int] = {}
        self._recent: deque[Rule] = deque(maxlen=_MOST_GENERATIONS // 2)

    def to_fixed_point(self) -> None:
        rewriter, before = self.rewriter, self.rewriter.count
        try:
            for node in self.worklist:
                if rewriter.limit is not None and rewriter.count >= rewriter.limit:
                    break
                self.visit(node)
        finally:
            if rewriter.count > before:
                self.worklist.finish()

    def visit(self, node: Node) -> None:
        """Apply the first rule that will at `node`."""
        entries = self._entries(node)
        if not entries or node.graph is None or (node.attributes and has_references(node)):
            return
        fed_by = {p.op_type for x in node.inputs if x is not None and (p := x.producer())}
        with self._builder(node.graph) as builder:
            builder.start(node)
            for rule, form in entries:
                if form is None:
                    match = Match(builder, (node,), node.outputs, self._states[rule])
                    arguments = {"match": match} if len(rule.parameters) > 1 else {}
                    if self._attempt(rule, match, (node,), arguments):
                        return
                elif self.may_match(form, fed_by) and self._search(rule, form, node, builder):
                    return

    def may_match(self, form: Form, fed_by: set[str]) -> bool:
        return form.fed_by <= fed_by

    def _entries(self, node: Node) -> list[tuple[Rule, Form | None]]:
        key = node.domain, node.op_type
        if (entries := self._index.get(key)) is None:
            entries = self._index[key] = []
            for rule in self.rules:
                entries += [(rule, form) for form in rule.forms if form.key == key]
                named = node.op_type in rule.op_types and node.domain == rule.domain
                if named or not (rule.patterns or rule.op_types):
                    entries.append((rule, None))
        return entries

    def _builder(self, graph: Graph) -> ReplacementBuilder:
        if graph not in self._builders:
            outer = graph.owner and graph.owner.graph
            parent = self._builder(outer) if outer else None
            self._builders[graph] = ReplacementBuilder(
                self.model, graph, self.opset_imports, self.rewriter.strict, parent
            )
        return self._builders[graph]

    def _search(self, rule: Rule, form: Form, root: Node, builder: ReplacementBuilder) -> bool:
        def accept() -> bool:
            bound = self.matcher.bound
            nodes = list(dict.fromkeys(n for key, n in bound.items() if type(key) is Call))
            outputs = [bound[output.call].outputs[output.index] for output in form.outputs]
            if len(outputs) > 1 and len(set(outputs)) < len(outputs):
                return False
            match = Match(builder, nodes, outputs, self._states[rule])
            exclusive = rule.exclusive or any(map(ops.is_random, nodes))
            if exclusive and (shared := match.shared_value()) is not None:
                return self.matcher.miss(
                    root, "{} is also read outside the match", shared, complete=True
                )
            found = {variable.name: bound.get(variable) for variable in form.variables}
            found["match"] = match
            return self._attempt(rule, match, (), {n: found.get(n) for n in rule.parameters})

        return self.matcher.search(form, root, accept)

    def _attempt(
        self, rule: Rule, match: Match, node: tuple[Node, ...], arguments: dict[str, Any]
    ) -> bool:
        inputs = match.root.inputs
        try:
            result = rule.function(*node, **arguments)
            in_place = result is True and not rule.patterns
            pairs = [] if result is None or in_place else _pairs(rule, match, result)
        except BaseException as error:
            if not (isinstance(error, BuildError) and error.code == "size-unavailable"):
                match.builder.discard()
                error.add_note(f"in the rule {rule.name}, at {match.root}")
                raise
            in_place, pairs, match.reason = False, [], error.diagnostics[0].message
        if pairs and self._calls_itself(match):
            pairs, match.reason = [], "the function would call itself"
        if pairs or in_place:
            return self.commit(rule, match, pairs, inputs)
        match.builder.discard()
        return self.matcher.miss(
            match.root, "{}", match.reason or "the rule declined", complete=True
        )

    def _calls_itself(self, match: Match) -> bool:
        functions, body = self.model.functions, self.worklist.graph
        if body is self.model.graph:
            return False
        called = [functions.get(node.op_identifier()) for node in match.builder.built()]
        return any(function is not None and function.graph is body for function in called)

    def commit(
        self,
        rule: Rule,
        match: Match,
        pairs: list[tuple[Value, Value]],
        inputs: Sequence[Value | None],
    ) -> bool:
        root, worklist = match.root, self.worklist
        built = match.builder.built()
        fresh = [n for node in built for n in (node, *_inner_nodes(node))]
        origin = (root.origin or Origin())._replace(rule=rule.name)
        for node in fresh:
            node.origin = node.origin or origin
        for old, new in pairs:
            _inherit(old, new, built)
            if old.symbolic is not None:
                match.builder.sizes.heirs[old] = new
            worklist.replace(old, new)
        if not pairs:
            worklist.edited(root)
        worklist.add_first(fresh)
        unused = [value for node in built if not node.is_used() for value in node.outputs]
        removed = worklist.release([*unused, *([old for old, _ in pairs] or inputs)])
        self._record(rule, root, fresh, removed)
        return True

    def _record(self, rule: Rule, root: Node, fresh: list[Node], removed: list[Node]) -> None:
        rewriter, generations = self.rewriter, self._generations
        rewriter.tally(rule.name, root.origin)
        self._recent.append(rule)
        made = set(fresh)
        generation = 1 + min(generations.get(n, 0) for n in (root, *removed) if n not in made)
        generations.update((n, generation) for n in (root, *fresh) if n.graph is not None)
        if generation > _MOST_GENERATIONS:
            names = ", ".join(sorted({recent.name for recent in self._recent}))
            raise RewriteError(
                "rule-loop",
                f"rewriting does not end: each of these rules keeps applying again: {names}",
                location=rule.location,
                fix="leave one out, or make it decline what it or another rule has built",
                node=root,
            )


def _inner_nodes(node: Node) -> list[Node]:
    return [inner for subgraph in node.subgraphs for inner in subgraph.all_nodes()]


def _pairs(rule: Rule, match: Match, result: Any) -> list[tuple[Value, Value]]:
    """Each output that changes, with its replacement."""
    results = result if isinstance(result, list | tuple) else (result,)
    if isinstance(result, bool) or len(results) > len(match.outputs):
        raise rule.error(f"returned {result!r:.60} for {len(match.outputs)} outputs", match.root)
    if rule.patterns and len(results) < len(match.outputs):
        raise rule.error(f"replaced {len(results)} of {len(match.outputs)} outputs", match.root)
    pairs = []
    for old, given in zip(match.outputs, results):
        if given is None or given is old or not old.use_count():
            continue
        new = given if type(given) is Value else match.builder.literal(given, old.dtype)
        if _conflicts(old, new):
            raise rule.error(f"replaces a {old.type} by a {new.type}, at {match.root}", match.root)
        if not _is_needed_copy(old, new):
            pairs.append((old, new))
    if rule.patterns and _feeds_back(match, pairs):
        match.decline("the replacement would depend on a value that it replaces")
        return []
    return pairs


def _conflicts(old: Value, new: Value) -> bool:
    if old.dtype != new.dtype and old.dtype and new.dtype:
        return True
    if old.shape is None or new.shape is None or old.shape == new.shape:
        return False
    return old.rank != new.rank or False in map(dims.equal, old.shape, new.shape)


def _is_needed_copy(old: Value, new: Value) -> bool:
    """Whether `old` is a graph output's Identity that replacing it would only make again."""
    node, source = old.producer(), new.producer()
    if node is None or node.op_type != "Identity" or node.domain or not old.is_graph_output():
        return False
    if old.use_count() > 1 and old.consumers():
        return False
    if (copied := node.inputs[0]) is not new:
        return copied is not None and copied.const_value is not None and source is None
    return source is None or source.graph is not node.graph or new.is_graph_output()


def _feeds_back(match: Match, pairs: list[tuple[Value, Value]]) -> bool:
    """Whether a replacement depends on a replaced value, as it may if several nodes make those."""
    replaced = {old for old, _ in pairs}
    if len({old.producer() for old in replaced}) < 2:
        return False
    # What all the replaced values are made from cannot be made from one of them.
    seen = set.intersection(*(_sources(old, match.nodes) for old in replaced))
    stack = [new for _, new in pairs]
    while stack:
        if (value := stack.pop()) in replaced:
            return True
        if value not in seen and (node := value.producer()) is not None:
            seen.add(value)
            stack += [x for x in node.inputs if x is not None]
            stack += [x for subgraph in node.subgraphs for x in subgraph.captured()]
    return False


def _sources(value: Value, nodes: Sequence[Node]) -> set[Value]:
    node = value.producer()
    inputs = [x for x in node.inputs if x is not None] if node and node in nodes else []
    return set(inputs).union(*(_sources(x, nodes) for x in inputs))


def _inherit(old: Value, new: Value, built: list[Node]) -> None:
    """Give a replacement the names, the notes and the known sizes of what it replaces."""
    source, node = old.producer(), new.producer()
    if new.name is None and not old.is_graph_output():
        new.name = old.name
    if source is not None and node is not None and node in built:
        inherit_facts(new, old)
        node.name = node.name or source.name
        if source._notes and source.metadata_props:
            node.metadata_props.update(source.metadata_props | node.metadata_props)
