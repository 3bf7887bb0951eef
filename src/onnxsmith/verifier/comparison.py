"""Comparing two ONNX models."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx

from onnxsmith import diagnostics, ir, ops
from onnxsmith.diagnostics import Difference, Verification, VerificationError, format_value
from onnxsmith.ir import Model, Value
from onnxsmith.ir.names import name_values
from onnxsmith.ops.legalization.accuracy import round_each_step
from onnxsmith.verifier.archives import read_arrays
from onnxsmith.verifier.inputs import GENERATED_SETS, generate_inputs
from onnxsmith.verifier.locate import locate, sources_of, upstream
from onnxsmith.verifier.pairing import align_names
from onnxsmith.verifier.randomness import random_outputs, random_values
from onnxsmith.verifier.reproducer import write_reproducer
from onnxsmith.verifier.running import Runtime, fits_default_session
from onnxsmith.verifier.similarity import Similarity, similarity
from onnxsmith.verifier.steering import steer
from onnxsmith.verifier.steps import Steps, by_name, tolerances_of, twins_of
from onnxsmith.verifier.tolerance import Tolerance
from onnxsmith.verifier.trials import (
    Cut,
    Expected,
    Feeds,
    Probed,
    Runner,
    expect,
    run_trials,
    warn_if_inconclusive,
)

AnyPath: TypeAlias = str | os.PathLike[str]
AnyModel: TypeAlias = Model | onnx.ModelProto | AnyPath


def compare(
    reference: AnyModel,
    candidate: AnyModel,
    inputs: Feeds | AnyPath | Iterable[Feeds | AnyPath] | None = None,
    *,
    outputs: Mapping[str, str] | None = None,
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
    rtol: float | None = None,
    atol: float | None = None,
    artifacts_dir: AnyPath | None = None,
    provider: str | None = None,
) -> Verification:
    """Run two models on the same inputs. The result is true if their outputs agree.

    `inputs` is a dict of arrays or an .npz file, or a list of those. Without it, valid inputs are
    generated from `seed`, at several sizes of each dynamic axis that `sizes` does not fix, and
    for each side of each `If`. `outputs` maps the reference's values to compare to the candidate's.
    On a mismatch the result names the first value that differs, and `artifacts_dir` gets a
    reproducer. With a `provider`, such as "webgpu", the candidate runs there.
    """
    tolerance = Tolerance(rtol, atol)
    with diagnostics.stage("load"):
        first, second = _model(reference), _model(candidate)
        if outputs:
            _choose_outputs(first, outputs.keys(), "reference")
            _choose_outputs(second, outputs.values(), "candidate")
        renamed = _pair_names(first, second, "inputs")
        if outputs:
            order = dict(zip(outputs, second.graph.outputs))
        else:
            order = _pair_names(first, second, "outputs")
        _rename(second, renamed, order)
        optimize = fits_default_session(first, second)
        theirs, ours = Runtime(first, optimize), Runtime(second, optimize, provider=provider)
        theirs.load()
        ours.load()
        first, second = theirs.model, ours.model

    @functools.cache
    def rounding() -> ops.Session | None:
        copy = ir.clone(first)
        return ops.Session(copy, optimize=optimize) if round_each_step(copy) else None

    def run_rounding(feeds: Feeds) -> Sequence[object]:
        """On the CPU the runtime keeps float16 wider between nodes, but need not."""
        return session.run(feeds) if (session := rounding()) else ()

    ask = functools.partial(
        expect,
        reference=theirs.run_fixed,
        alike=[run_rounding],
        names=list(order),
        tolerance=tolerance,
        tolerances=tolerances_of(tolerance, first.graph.outputs, second.graph.outputs),
        random=random_outputs(first),
    )
    align = functools.cache(functools.partial(align_names, first, second))
    steps = Steps(first, second, optimize)

    def probe(expected: Expected, cut: Cut) -> Probed | None:
        align()
        return steps.probe(expected, cut)

    empty = [i for i, value in enumerate(first.graph.outputs) if 0 in (value.shape or ())]
    with diagnostics.stage("compare"):
        if inputs is None:
            sets, enough, notes = input_sets([first, second], sizes, seed)
        else:
            sets, enough, notes = InputSets(given_inputs(first, inputs), None, [])
        scored = _Scored(ask, ours.run)
        verification, failed = run_trials(sets, scored.ask, scored.run, enough, probe, empty)
        scored.add_to(verification)
    verification.notes += ours.notes + notes
    diagnostics.record_verification(verification)
    if verification.unverified or (
        inputs is not None and len(verification.compared) < len(verification.trials)
    ):
        trial = next((t for t in verification.trials if t.skipped), None)
        message = f"{trial.label} was {trial.skipped}" if trial else "no inputs were given"
        fix = "give inputs or sizes that the reference model accepts"
        raise VerificationError("cannot-compare", message, fix=fix)
    warn_if_inconclusive(verification, "give inputs like those that the model is meant for")
    if failed and (trial := verification.mismatch) and trial.failure and trial.outputs:
        verification.first_difference = trial.outputs[0]
    elif failed and trial and trial.outputs:
        with diagnostics.stage("locate"):
            align()
            value, layers = _locate(first, second, failed, trial.outputs)
            verification.layers, verification.first_difference = [*layers.values()], layers[value]
            if artifacts_dir is not None:
                right = {value.name or "" for value, layer in layers.items() if layer.ok}
                cut = _cut(first, second, value, right, failed.feeds)
                verification.reproducer = write_reproducer(artifacts_dir, *cut)
    return verification


class InputSets(NamedTuple):
    """Labelled inputs, how many of them to compare at least, and what they leave out."""

    sets: Iterable[tuple[str, Feeds]]
    enough: int | None
    notes: list[str]


def input_sets(
    models: Sequence[Model], sizes: Mapping[str, int] | None = None, seed: int = 0
) -> InputSets:
    """Generated inputs for the first model, and those that take the other sides of each `If`."""
    usual = generate_inputs(models[0], sizes, seed)
    usual = itertools.chain([next(usual)], usual)  # a bad request is refused before the search
    found = [steer(model, sizes, seed) for model in models]
    steered = dict(each for result in found for each in result.sets)
    notes = [*dict.fromkeys(note for result in found for note in result.notes)]
    return InputSets(itertools.chain(steered.items(), usual), len(steered) + GENERATED_SETS, notes)


class _Scored:
    """Sees each trial's results go by, and keeps only how similar they are."""

    def __init__(self, ask: Callable[[str, Feeds], Expected], candidate: Runner) -> None:
        self._ask, self._candidate = ask, candidate
        self._wanted: Sequence[object] = ()
        self._scores: list[list[Similarity]] = []

    def ask(self, label: str, feeds: Feeds) -> Expected:
        expected = self._ask(label, feeds)
        self._wanted = expected.outputs
        self._scores.append([])
        return expected

    def run(self, feeds: Feeds) -> Sequence[object]:
        got = self._candidate(dict(feeds))
        self._scores[-1] = [similarity(*pair) for pair in zip(self._wanted, got)]
        return got

    def add_to(self, verification: Verification) -> None:
        places = [n for n, trial in enumerate(verification.trials) if trial.skipped is None]
        for place, scores in zip(places, self._scores):
            if (trial := verification.trials[place]).failure is None:
                outputs = tuple(
                    replace(found, cosine=score.cosine, label_agreement=score.label_agreement)
                    for found, score in zip(trial.outputs, scores)
                )
                verification.trials[place] = replace(trial, outputs=outputs)


def _choose_outputs(model: Model, names: Iterable[str], role: str) -> None:
    name_values(model.graph)
    known = by_name(model)
    declared = [value.name for value in model.graph.outputs]
    model.graph.outputs = ()
    for name in names:
        if name not in known:
            message = f"the {role} has no value {name!r}; its outputs are {format_value(declared)}"
            raise VerificationError("cannot-compare", message)
        model.graph.add_output(known[name])


def _compute(model: Model, values: Sequence[Value], feeds: Feeds) -> list[Any]:
    """Run only as much of `model` as gives these values of its main graph."""
    part = ir.extract(model, None, values)
    needed = {value.name for value in part.graph.inputs}
    return ops.Session(part).run({name: feeds[name] for name in feeds if name in needed})


def _locate(
    reference: Model, candidate: Model, expected: Expected, outputs: Iterable[Difference]
) -> tuple[Value, dict[Value, Difference]]:
    """The first value of `candidate` to differ from its twin in `reference`."""
    random = random_values(reference)
    twins = {
        value: twin for value, twin in twins_of(candidate, reference).items() if twin not in random
    }

    def measure(values: list[Value]) -> list[Difference]:
        run = functools.partial(_compute, reference, [twins[value] for value in values])
        names = [value.name or "" for value in values]
        tolerances = tolerances_of(expected.tolerance, values, [twins[value] for value in values])
        inner = expect("", expected.feeds, run, names, tolerances=tolerances)
        got = _compute(candidate, values, expected.feeds)
        return [inner.difference(*pair) for pair in enumerate(got)]

    wrong = {value: found for value, found in zip(candidate.graph.outputs, outputs) if not found.ok}
    order = {value: position for position, value in enumerate(twins) if value.producer()}
    return locate(wrong, order, sources_of, measure)


def _cut(
    reference: Model, candidate: Model, wrong: Value, right: set[str], feeds: Feeds
) -> tuple[dict[str, Model], dict[str, Feeds]]:
    """What lies between the `right` values and the `wrong` one in both models, and its inputs."""
    theirs, ours = by_name(reference), by_name(candidate)
    theirs.update(zip([v.name or "" for v in candidate.graph.outputs], reference.graph.outputs))
    target = theirs[wrong.name or ""]
    right.update(value.name or "" for value in reference.graph.inputs if value.default is None)
    names: dict[str, None] = {}
    for start, known in ((wrong, ours), (target, theirs)):
        stop = {known[name] for name in right}
        names.update(
            (value.name or "", None)
            for value in upstream([start], sources_of, stop)
            if value in stop
        )
    arrays = _compute(reference, [theirs[name] for name in names], feeds) if names else []
    models = {
        "reference": ir.extract(reference, [theirs[name] for name in names], [target]),
        "candidate": ir.extract(candidate, [ours[name] for name in names], [wrong]),
    }
    return models, {"inputs": dict(zip(names, arrays))}


def _model(source: AnyModel) -> Model:
    """A private copy, with its types inferred."""
    if isinstance(source, Model):
        model = ir.clone(source)
    else:
        model = ir.from_proto(source) if isinstance(source, onnx.ModelProto) else ir.load(source)
    ops.infer_shapes(model)
    return model


def _pair_names(first: Model, second: Model, kind: str) -> dict[str, Value]:
    """The second model's input or output for each name in the first: by name, else by position."""
    ours, theirs = (
        {value.name or "": value for value in getattr(model.graph, kind) if value.default is None}
        for model in (first, second)
    )
    if len(ours) != len(theirs):
        a, b = format_value([*ours]), format_value([*theirs])
        message = f"the reference has the {kind} {a}, and the candidate {b}"
        fix = "choose the outputs to compare, as in --output A=B" if kind == "outputs" else None
        raise VerificationError("cannot-compare", message, fix=fix)
    unmatched = (value for name, value in theirs.items() if name not in ours)
    return {name: theirs[name] if name in theirs else next(unmatched) for name in ours}


def _rename(model: Model, inputs: dict[str, Value], outputs: dict[str, Value]) -> None:
    for name, value in inputs.items():
        value.name = name
    model.graph.outputs = list(outputs.values())


def given_inputs(model: Model, inputs: Any) -> list[tuple[str, Feeds]]:
    declared = {value.name: value for value in model.graph.inputs}
    required = {name for name, value in declared.items() if value.default is None}
    sets: list[tuple[str, Feeds]] = []
    for given in [inputs] if isinstance(inputs, Mapping | str | os.PathLike) else inputs:
        if not isinstance(given, Mapping | str | os.PathLike):
            message = f"inputs are a dict of arrays or an .npz file, not {format_value(given)}"
            raise VerificationError("cannot-compare", message)
        label = f"input set {len(sets)}" if isinstance(given, Mapping) else os.fspath(given)
        feeds = dict(given) if isinstance(given, Mapping) else read_arrays(given)
        if not required <= feeds.keys() <= declared.keys():
            message = (
                f"{label} has {format_value([*feeds])}; the model takes {format_value([*declared])}"
            )
            raise VerificationError("cannot-compare", message)
        sets.append((label, {name: _typed(array, declared[name]) for name, array in feeds.items()}))
    return sets


def _typed(array: Any, value: Value) -> Any:
    """An .npz file holds strings as fixed-width text, and bfloat16 and the like as raw bytes."""
    if not isinstance(array, np.ndarray) or not value.dtype:
        return array
    if array.dtype.kind == "V" and array.itemsize == value.dtype.numpy().itemsize:
        return array.view(value.dtype.numpy())
    return array.astype(object) if array.dtype.kind == "U" else array
