"""Applying rules until none applies."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from onnxsmith import diagnostics, ir, ops
from onnxsmith._collector import collector_paused
from onnxsmith.diagnostics import BuildError, RewriteError
from onnxsmith.ir import Graph, Model, Node, Origin, Value
from onnxsmith.ir.backend import active_backend
from onnxsmith.rewriter.building import ReplacementBuilder
from onnxsmith.rewriter.match import Match, State
from onnxsmith.rewriter.matching import Matcher
from onnxsmith.rewriter.patterns import Form
from onnxsmith.rewriter.replacing import inherit, replacements
from onnxsmith.rewriter.rules import Rule
from onnxsmith.rewriter.worklist import Worklist

# A new node's generation is one more than the lowest among the nodes that its rewrite removed.
# Only rules that undo each other reach this many.
_MOST_GENERATIONS = 300
# The rule is sound, but this model cannot express its replacement.
_DECLINING = ("size-unavailable", "opset-too-low")

Entry: TypeAlias = tuple[Rule, Form | None]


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
        self.limit = limit
        self.strict = strict
        self.count = 0
        self.fired: Counter[str] = Counter()
        self.last_rule: str | None = None
        self.last_origin: Origin | None = None

    def run(self, model: Model) -> int:
        """Rewrite the graph, its subgraphs and the functions. Returns the number of rewrites."""
        before, functions = self.count, list(model.functions.values())
        Run(self, model, model.graph, model.opset_imports).to_fixed_point()
        for function in functions:
            Run(self, model, function.graph, function.opset_imports).to_fixed_point()
            if self.count > before:
                for domain, version in function.opset_imports.items():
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
    with collector_paused():
        rewriter.run(ops.infer_shapes(model))
    return model


class Run:
    """A rewriter at work on the main graph or on one function."""

    def __init__(
        self, rewriter: Rewriter, model: Model, graph: Graph, opset_imports: dict[str, int]
    ) -> None:
        self.rewriter = rewriter
        self.model = model
        self.opset_imports = opset_imports
        self.rules = [rule for rule in rewriter.rules if rule.since <= opset_imports.get("", 0)]
        forms = [form for rule in self.rules for form in rule.forms]
        reach = max([2, *(form.depth for form in forms)])
        # The worklist follows changes downward, and these patterns also depend on their siblings.
        self._looks_sideways = any(x.call is not form.root for form in forms for x in form.outputs)
        self.matcher = Matcher(opset_imports)
        self.worklist = Worklist(graph, opset_imports, reach)
        self._index: dict[tuple[str, str, frozenset[str]], list[Entry]] = {}
        self._builders: dict[Graph, ReplacementBuilder] = {}
        self._states: dict[Rule, State] = defaultdict(dict)
        self._generations: dict[Node, int] = {}
        self._recent: deque[Rule] = deque(maxlen=_MOST_GENERATIONS // 2)

    def to_fixed_point(self) -> None:
        rewriter, before = self.rewriter, self.rewriter.count
        try:
            while self._sweep() and self._looks_sideways:
                self.worklist.add_first(list(self.worklist.graph.all_nodes()))
        finally:
            if rewriter.count > before:
                self.worklist.finish()

    def _sweep(self) -> bool:
        rewriter, before = self.rewriter, self.rewriter.count
        for node in self.worklist:
            if rewriter.limit is not None and rewriter.count >= rewriter.limit:
                return False
            self.visit(node)
        return rewriter.count > before

    def visit(self, node: Node) -> None:
        """Apply the first rule that accepts `node`."""
        sources = [x._producer.op_type for x in node.inputs if x is not None and x._producer]
        key = node.domain, node.op_type, frozenset(sources)
        if (entries := self._index.get(key)) is None:
            entries = self._index[key] = self._entries(*key)
        if not entries or node.graph is None or (node.attributes and node.has_references()):
            return
        builder = self._builders.get(node.graph) or self._builder(node.graph)
        builder.start(node)
        token = active_backend.set(builder)  # `with builder`, at a fraction of the cost
        try:
            for rule, form in entries:
                if form is None:
                    match = Match(builder, (node,), node.outputs, self._states[rule])
                    arguments = {"match": match} if len(rule.parameters) > 1 else {}
                    if self._attempt(rule, match, (node,), arguments):
                        return
                elif self._search(rule, form, node, builder):
                    return
        finally:
            active_backend.reset(token)

    def may_match(self, form: Form, sources: frozenset[str]) -> bool:
        return all(choices & sources for choices in form.fed_by)

    def _entries(self, domain: str, op_type: str, sources: frozenset[str]) -> list[Entry]:
        """What to try on a node of this operator, whose inputs come from those in `sources`."""
        entries: list[Entry] = []
        for rule in self.rules:
            forms = [form for form in rule.forms if form.key == (domain, op_type)]
            entries += [(rule, form) for form in forms if self.may_match(form, sources)]
            named = op_type in rule.op_types and domain == rule.domain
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
            nodes = self.matcher.nodes()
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
        self, rule: Rule, match: Match, node: tuple[Node, ...], arguments: Mapping[str, object]
    ) -> bool:
        inputs = match.root.inputs
        try:
            result = rule.function(*node, **arguments)
            in_place = result is True and not rule.patterns
            pairs = [] if result is None or in_place else replacements(rule, match, result)
        except BaseException as error:
            if not (isinstance(error, BuildError) and error.code in _DECLINING):
                match.builder.discard()
                error.add_note(f"in the rule {rule.name}, at {match.root}")
                raise
            in_place = False
            pairs = []
            match.reason = error.diagnostics[0].message
        if pairs and self._calls_itself(match):
            pairs = []
            match.reason = "the function would call itself"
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
        fresh = built + [n for node in built for sub in node.subgraphs for n in sub.all_nodes()]
        origin = (root.origin or Origin())._replace(rule=rule.name) if fresh else None
        for node in fresh:
            node.origin = node.origin or origin
        for old, new in pairs:
            inherit(old, new, built)
            if old.symbolic is not None:
                match.builder.sizes.replacements[old] = new
            worklist.replace(old, new)
        if not pairs:
            worklist.edited(root)
        worklist.add_first(fresh)
        unused = [value for node in built if not node.is_used() for value in node.outputs]
        released = [old for old, _ in pairs] if pairs else inputs
        removed = worklist.release([*unused, *released])
        self._record(rule, root, fresh, removed)
        return True

    def _record(self, rule: Rule, root: Node, fresh: list[Node], removed: list[Node]) -> None:
        rewriter, generations = self.rewriter, self._generations
        rewriter.tally(rule.name, root.origin)
        self._recent.append(rule)
        generations.update(dict.fromkeys(fresh, _MOST_GENERATIONS))  # some are removed already
        generation = 1 + min([generations.get(node, 0) for node in (root, *removed)])
        generations.update(
            dict.fromkeys(fresh if root.graph is None else (root, *fresh), generation)
        )
        if generation > _MOST_GENERATIONS:
            names = ", ".join(sorted({recent.name for recent in self._recent}))
            raise RewriteError(
                "rule-loop",
                f"rewriting does not end: each of these rules keeps applying again: {names}",
                location=rule.location,
                fix="leave one out, or make it decline what it or another rule has built",
                node=root,
            )
