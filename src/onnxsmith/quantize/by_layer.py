"""How the drift grows from layer to layer, for the report."""

from __future__ import annotations

from collections.abc import Collection, Iterator

import numpy as np

from onnxsmith import diagnostics, ir
from onnxsmith.diagnostics.outcome import Difference, DriftRecord
from onnxsmith.ir import Model, Value
from onnxsmith.ir.tensors import Array
from onnxsmith.quantize.calibration import graph_inputs
from onnxsmith.quantize.layers import Layer, operand
from onnxsmith.quantize.quantization import Quantization
from onnxsmith.targets import Target
from onnxsmith.verifier.drift import Drift, Reference
from onnxsmith.verifier.trials import Feeds


def record(
    quantization: Quantization,
    widened: Collection[Layer],
    reference: Reference,
    drift: Drift,
    target: Target,
) -> None:
    """Tell the user of the drift: in notes, and layer by layer if a page is being written."""
    if widened and drift.ok:
        names = ", ".join(drift.widened)
        diagnostics.report("layers-widened", f"to keep the drift within its limit: {names}")
    if reference.is_scant():
        message = f"the drift was measured on only {drift.basis}, which says little"
        diagnostics.report("not-calibrated", message, fix="give more inputs as calibration")
    if diagnostics.wants_page():
        with diagnostics.stage("measure drift by layer"):
            layers = list(_drift_by_layer(quantization, widened, reference.calls[0], target))
        diagnostics.record_drift(DriftRecord(str(drift), layers))


def _drift_by_layer(
    quantization: Quantization, widened: Collection[Layer], call: Feeds, target: Target
) -> Iterator[Difference]:
    """The error at the input of each layer, as a share of that input's root mean square."""
    inputs = graph_inputs(quantization.floats, [call], target)
    for model, copy, calls in zip(quantization.floats, quantization.copies(widened), inputs):
        pairs: dict[Layer, tuple[Value, Value]] = {}
        for layer in filter(copy.taps.__contains__, quantization.layers):
            reader = (layer.products or [layer.node])[0]
            if reader.graph is model.graph and operand(reader).const_value is None:
                pairs[layer] = operand(reader), copy.taps[layer].value
        if not (calls and pairs):
            continue
        theirs = _values(model, [x for x, _ in pairs.values()], calls[0], target)
        ours = _values(copy.model, [x for _, x in pairs.values()], calls[0], target)
        for layer, (original, rounded) in pairs.items():
            want, got, factors = theirs[original], ours[rounded], copy.taps[layer].factors
            if want.shape == got.shape and np.isfinite(want).all() and want.any():
                errors = want - (got if factors is None else got / factors)
                share = np.linalg.norm(errors.astype(float)) / np.linalg.norm(want.astype(float))
                yield Difference(
                    layer.name, str(original.type), float(abs(errors).max()), float(share)
                )


def _values(model: Model, values: list[Value], call: Feeds, target: Target) -> dict[Value, Array]:
    wanted = list(dict.fromkeys(values))
    session = target.open_session(ir.extract(model, outputs=wanted))
    return dict(zip(wanted, session.run({name: call[name] for name in session.input_names})))
