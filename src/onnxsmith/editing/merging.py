"""`onnxsmith.merge`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

from onnxsmith import diagnostics, ir, ops
from onnxsmith.diagnostics import Verification
from onnxsmith.editing.checking import GivenInputs, check, loaded, require_agreement, showing
from onnxsmith.editing.joining import Junction, Port
from onnxsmith.editing.sources import Edited, Source, deliver, load_source, refusal, unknown
from onnxsmith.ir import Model
from onnxsmith.ir.tensors import Array
from onnxsmith.verifier.comparison import AnyPath, InputSets, given_inputs, input_sets
from onnxsmith.verifier.equivalence import reusable
from onnxsmith.verifier.running import Runtime, fits_default_session
from onnxsmith.verifier.steps import Steps, tolerances_of
from onnxsmith.verifier.tolerance import Tolerance
from onnxsmith.verifier.trials import Cut, Expected, Feeds, Probed, expect


def merge(
    models: Sequence[Source],
    destination: AnyPath | None = None,
    *,
    connect: Mapping[str, str] | None = None,
    side_by_side: bool = False,
    keep: Sequence[str] = (),
    opset_version: int | None = None,
    verify: bool = True,
    verify_inputs: GivenInputs | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    external_data: bool | None = None,
) -> Edited:
    """Join models end to end or `side_by_side`, verify the result, and write it to `destination`.

    End to end, an input reads the earlier output that `connect` maps its name to, or that has its
    name. If no input of a model does, they take the previous model's outputs in order. The other
    inputs are the result's, shared by name. Its outputs are those not read, and those in `keep`.
    """
    tolerance = Tolerance(rtol, atol)
    if not isinstance(models, list | tuple) or len(models) < 2:
        raise refusal("merging takes a list of two models or more")
    if side_by_side and connect:
        raise refusal("models that are side by side have no connections")
    with diagnostics.stage("load"):
        sources = [load_source(model) for model in models]
    with diagnostics.stage("merge"):
        later = [value.name for source in sources[1:] for value in source.graph.inputs]
        for name in connect or {}:
            if name not in later:
                raise unknown(name, "input to connect", later)
        junction = Junction(_opset_imports(sources, opset_version))
        for number, source in enumerate(sources):
            is_linked = number > 0 and not side_by_side
            links = _links(source, number, junction.names, connect or {}) if is_linked else {}
            junction.add(source, links)
        result = junction.finish([keep] if isinstance(keep, str) else keep)
    verification = None
    if verify:
        with diagnostics.stage("verify"):
            verification = _verify(sources, junction, reusable(verify_inputs), tolerance)
            require_agreement(verification)
    return deliver(Edited(result, verification), destination, external_data)


def _opset_imports(sources: list[Model], standard: int | None) -> dict[str, int]:
    """The newest version of each domain, but for those of functions, which are inlined."""
    imports: dict[str, int] = {}
    for source in sources:
        inlined = {domain for domain, _, _ in source.functions if domain}
        for domain in source.opset_imports.keys() - inlined:
            imports[domain] = max(source.opset_imports[domain], imports.get(domain, 0))
    return dict(sorted(imports.items())) | ({} if standard is None else {"": standard})


def _links(
    source: Model, number: int, outputs: Mapping[Port, str], connect: Mapping[str, str]
) -> dict[str, Port]:
    latest = {name: port for port, name in outputs.items()}
    required = [value.name or "" for value in source.graph.inputs if value.default is None]
    links = {name: latest[name] for name in required if name in latest}
    for name in (value.name or "" for value in source.graph.inputs):
        if name in connect:
            if connect[name] not in latest:
                raise unknown(connect[name], "earlier output", latest)
            links[name] = latest[connect[name]]
    if not links:
        previous = [port for port in outputs if port.part == number - 1]
        if len(previous) != len(required):
            given = [outputs[port] for port in previous]
            message = f"model {number} gives {given}, and model {number + 1} takes {required}"
            raise refusal(message, "say which output each input reads, with `connect`")
        links = dict(zip(required, previous))
    for name, port in links.items():
        message = f"{name!r} of model {number + 1} reads {outputs[port]!r} of model {port.part + 1}"
        diagnostics.report("connected", message)
    return links


def _verify(
    sources: list[Model], junction: Junction, given: GivenInputs | None, tolerance: Tolerance
) -> Verification:
    """The runtime may fuse the result otherwise than its parts, which a quantizer magnifies.

    The result as it is written then stands between the sources and a default session.
    """
    model = junction.model
    optimize = fits_default_session(model)
    verification = _Chain(sources, junction, optimize).verify(_inputs(model, given), tolerance)
    if not verification.mismatch or not optimize:
        return verification
    if not _Chain(sources, junction, False).verify(_inputs(model, given), tolerance):
        return verification
    written, default = loaded(model, False, "the result"), loaded(model, True, "the result")
    steps = Steps(written.model, default.model, True, as_written=True)
    inputs = _inputs(model, given)
    return check(inputs, written.run_fixed, default.run, default, tolerance, steps.probe)


def _inputs(model: Model, given: GivenInputs | None) -> InputSets:
    if given is None:
        return input_sets([ops.infer_shapes(ir.clone(model))])
    return InputSets(given_inputs(model, given), None, [])


class _Chain:
    """The sources, each in a session of its own, with arrays passed between them."""

    def __init__(self, sources: list[Model], junction: Junction, optimize: bool) -> None:
        self._junction, self._optimize = junction, optimize
        self._parts = [loaded(x, optimize, f"model {n}") for n, x in enumerate(sources, 1)]
        self._merged = loaded(junction.model, optimize, "the result")
        wires = (port for wiring in junction.wiring for port in wiring.values())
        self._joints = [port for port in dict.fromkeys(wires) if isinstance(port, Port)]

    def verify(self, inputs: InputSets, tolerance: Tolerance) -> Verification:
        run = functools.partial(self._run, self._junction.ends, {})
        return check(inputs, run, self._merged.run, self._merged, tolerance, self._probe)

    def _run(self, wanted: list[Port], joints: Mapping[Port, Array], feeds: Feeds) -> list[Array]:
        """A part reads its inputs from `joints` where they are there."""
        made: dict[Port, Array] = {}
        for number, (part, wiring) in enumerate(zip(self._parts, self._junction.wiring)):
            known = {**made, **joints}
            given = {name: known[x] for name, x in wiring.items() if isinstance(x, Port)}
            for name, x in wiring.items():
                if isinstance(x, str) and x in feeds:
                    given[name] = feeds[x]
            results = part.run_fixed(given)
            made.update((Port(number, position), x) for position, x in enumerate(results))
        return [made[port] for port in wanted]

    @functools.cached_property
    def _showing_joints(self) -> Runtime:
        names = (self._junction.values[port].name or "" for port in self._joints)
        return Runtime(showing(self._junction.model, names), self._optimize)

    def _probe(self, expected: Expected, cut: Cut) -> Probed | None:
        """Give each part the merged model's own numbers, so that both meet a tie alike."""
        values = [self._junction.values[port] for port in self._joints]
        if cut is not Cut.CHOICES or not values or not all(x.producer() for x in values):
            return None
        ends = self._junction.ends
        shown = self._showing_joints.run(expected.feeds)
        joints = dict(zip(self._joints, shown[len(ends) :]))
        run = functools.partial(self._run, [*ends, *self._joints], joints)
        outputs = self._showing_joints.model.graph.outputs
        names = [*expected.names, *(f"the value {value.name!r}" for value in values)]
        tolerances = tolerances_of(expected.tolerance, outputs)
        return expect(expected.label, expected.feeds, run, names, tolerances=tolerances), shown
