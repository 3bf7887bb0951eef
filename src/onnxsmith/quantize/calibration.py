"""Calibration data: reading it, holding a part back, and giving each graph its inputs."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxsmith import diagnostics, ir
from onnxsmith.diagnostics import OnnxsmithError, VerificationError, format_value
from onnxsmith.ir import Model, Value
from onnxsmith.ir.tensors import Array
from onnxsmith.options import Options
from onnxsmith.quantize.sampling import sample_text
from onnxsmith.targets import Target
from onnxsmith.targets.precisions import SAMPLE, is_word, needs_preprocessor
from onnxsmith.verifier.archives import read_arrays
from onnxsmith.verifier.decoding import (
    TARGET_IDS,
    Stepper,
    is_decoder,
    needs_stepper,
    tokens_of,
    vocabulary_size,
)
from onnxsmith.verifier.trials import Feeds

_HELD_BACK_EVERY, _MOST_HELD_BACK = 4, 32
_ROWS_IN_A_CALL = 4
_MOST_WEIGHTS_TO_SAMPLE = 250_000_000  # which take about two minutes on two cores


class Data(NamedTuple):
    """The calls to calibrate on, and those to measure the drift on."""

    fitted: Sequence[Feeds] = ()
    held_back: Sequence[Feeds] = ()


def given_data(models: Sequence[Model], options: Options) -> Data | None:
    """The user's calls, checked against the first of `models`, if there are any."""
    source = options.calibration
    if is_word(source) and source == SAMPLE and not _can_sample(models):
        raise _bad("only a language model without an encoder can write its own calibration data")
    if source is None or is_word(source):
        return None
    calls: list[Feeds] = []
    for item in [source] if isinstance(source, Mapping | str | os.PathLike) else source:
        if not isinstance(item, Mapping | str | os.PathLike):
            raise _bad(f"a call is a dict of arrays or an .npz file, not {format_value(item)}")
        if not isinstance(item, Mapping) and needs_preprocessor(item):
            fix = "give calls or an .npz file, or export the model from its Hugging Face folder"
            raise _bad(f"there is no preprocessor to make inputs of {item}", fix)
        call = _checked(models, item if isinstance(item, Mapping) else read_arrays(item))
        calls += [call] if isinstance(item, Mapping) else _cut(models[0], call)
    if len(calls) == 1:
        calls = _cut(models[0], calls[0])
    if not calls:
        raise _bad("the calibration data holds no calls", "an iterator can be read only once")
    return _held_apart(calls, _HELD_BACK_EVERY)


def own_data(models: Sequence[Model], options: Options) -> Data:
    """Text that a language model writes, if that is asked for or is worth its time."""
    is_asked = options.calibration == SAMPLE
    is_default = options.calibration is None and options.precision == "int4"
    if not (is_asked or is_default) or not _can_sample(models):
        return Data()
    weights = sum(x.const_value.size for x in models[0].graph.initializers if x.const_value)
    if is_default and weights > _MOST_WEIGHTS_TO_SAMPLE:
        diagnostics.report(
            "not-calibrated",
            f"the weights are rounded plainly: calibrating {weights:.2g} takes many minutes",
            fix=f'for less drift, give calibration="{SAMPLE}" (--calibration {SAMPLE}) or a text',
        )
        return Data()
    try:
        calls = sample_text(models[0], options.first_tokens, options.target)
    except OnnxsmithError as error:
        message = f"the model could not write its own text: {error.diagnostics[0].message}"
        if is_asked:
            raise _bad(message) from None
        diagnostics.report("not-calibrated", message, fix="give calibration data")
        return Data()
    return _held_apart(calls, len(calls))


def graph_inputs(
    models: Sequence[Model], calls: Sequence[Feeds], target: Target
) -> list[Sequence[Feeds]]:
    """For each of `models`, all that it is fed in each call. A decoder starts with no past."""
    if not calls or not needs_stepper(models, calls[0]):
        return [calls] * len(models)
    *encoders, decoder = models
    sessions = [*map(target.open_session, encoders), target.open_session(_inputs_of(decoder))]
    of_decoder = []
    for call in calls:
        stepper = Stepper(sessions, call)
        if not stepper.is_stepwise:
            of_decoder.append(stepper.feeds(*tokens_of(call)))
    return [*([calls] * len(encoders)), of_decoder]


def _inputs_of(model: Model) -> Model:
    """A model with the same inputs, which takes no time to load."""
    inputs = model.graph.inputs
    shell = ir.extract(model, inputs, inputs[:1])
    shell.graph.outputs = []
    shell.graph.add_output(shell.graph.inputs[0], "unused")
    return shell


def _can_sample(models: Sequence[Model]) -> bool:
    return len(models) == 1 and is_decoder(models[0]) and vocabulary_size(models[0]) is not None


def _held_apart(calls: list[Feeds], every: int) -> Data:
    """The calls that are held back are spread over the data, which may be sorted."""
    every = min(max(every, len(calls) // _MOST_HELD_BACK), len(calls))
    held = range(every - 1, len(calls), every) if len(calls) > 1 else range(0)
    return Data([call for i, call in enumerate(calls) if i not in held], [calls[i] for i in held])


def _checked(models: Sequence[Model], call: Feeds) -> Feeds:
    """The arrays that the model takes, in its types. Others, such as labels, are left out."""
    declared = {x.name or "": x for x in models[0].graph.inputs}
    required = [name for name, x in declared.items() if x.default is None]
    if len(models) > 1:
        required.append(TARGET_IDS)
    elif is_decoder(models[0]):
        required = ["input_ids"]
    if lacking := [name for name in required if name not in call]:
        raise _bad(f"a call has {format_value([*call])}, and lacks the input {lacking[0]!r}")
    names = [name for name in call if name in declared or name in required]
    return {name: _typed(name, call[name], declared.get(name)) for name in names}


def _typed(name: str, given: Array, value: Value | None) -> Array:
    if value is not None and value.dtype is None:  # a sequence, or an optional
        return given
    array = np.asarray(given)
    if value is not None and value.dtype is not None:
        wanted = value.dtype.numpy()
        if (array.dtype.kind == "f") != (wanted.kind == "f") and wanted.kind in "fiub":
            raise _bad(f"the input {name!r} takes {wanted}, and a call has {array.dtype}")
        array = array.astype(wanted, copy=False)
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise _bad(f"a call has NaN in the input {name!r}")
    return array


def _cut(model: Model, call: Feeds) -> list[Feeds]:
    """Many inputs in one array as several calls, if all arrays have them on their first axis."""
    counts = {np.shape(array)[:1] for array in call.values()}
    pairs = [(x.shape, np.ndim(call[x.name or ""])) for x in model.graph.inputs if x.name in call]
    if len(counts) > 1 or counts == {()} or any(shape is None for shape, _ in pairs):
        return [call]
    ((count,),) = counts
    if all(rank == len(shape or ()) + 1 for shape, rank in pairs):
        return [{name: array[i] for name, array in call.items()} for i in range(count)]
    batches = {shape[0] if shape and isinstance(shape[0], int) else None for shape, _ in pairs}
    if len(batches) > 1:
        return [call]
    if fixed := batches.pop():
        return list(_slices(call, range(0, max(count - fixed, 0) + 1, fixed)))
    return list(_slices(call, range(0, count, min(_ROWS_IN_A_CALL, max(count // 4, 1)))))


def _slices(call: Feeds, starts: range) -> Iterator[Feeds]:
    for start in starts:
        yield {name: array[start : start + starts.step] for name, array in call.items()}


def _bad(message: str, fix: str | None = None) -> VerificationError:
    return VerificationError("bad-calibration", message, fix=fix)
