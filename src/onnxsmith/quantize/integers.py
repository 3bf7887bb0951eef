"""The plan for one model at 8 or 4 bits: the form of each layer, fitted to any data.

Making it changes no graph. `build` then writes it into a copy, with any layers left wider.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from onnxsmith.ir import DataType, Model, Value
from onnxsmith.ir.tensors import Array
from onnxsmith.options import Options
from onnxsmith.quantize.balancing import Gains, Rows, absorber, multiply_gains, typical_sizes
from onnxsmith.quantize.blocks import BLOCKS, Quantized
from onnxsmith.quantize.choices import Choices
from onnxsmith.quantize.convolutions import Convolutions
from onnxsmith.quantize.copies import Copy, Tap
from onnxsmith.quantize.feedback import Feedback
from onnxsmith.quantize.grids import Range
from onnxsmith.quantize.heads import is_head, outlying_gains
from onnxsmith.quantize.layers import Layer, operand
from onnxsmith.quantize.observing import Statistics, observe
from onnxsmith.quantize.shelf import Shelf
from onnxsmith.quantize.smoothing import smooth
from onnxsmith.quantize.writing import Form, Writer
from onnxsmith.targets.precisions import INTEGER_BITS
from onnxsmith.verifier.trials import Feeds

_SMALLEST = 1024
_WORTH_A_NODE = 1.3  # times less squared error, for smoothing that no earlier layer can apply
_ROWS_TO_JUDGE = 256


class IntegerPlan:
    def __init__(
        self,
        model: Model,
        layers: Sequence[Layer],
        calls: Sequence[Feeds],
        choices: Choices,
        options: Options,
    ) -> None:
        self._model, self._choices, self._target = model, choices, options.target
        self._bits, self._shelf = INTEGER_BITS[options.precision or ""], Shelf()
        self._convolution_layers = choices.convolutions(layers)
        self._convolutions = Convolutions(model.graph, self._convolution_layers)
        self._forms: dict[Layer, Form] = {}
        self._gains: list[tuple[Gains, Array]] = []
        self.layers: list[Layer] = []
        for layer in layers:
            if layer not in self._convolution_layers:
                if (form := self._form(layer)) is None:
                    continue
                self._forms[layer] = form
            self.layers.append(layer)
        # A head is not balanced: its largest columns are those that meet the largest inputs.
        self._products = {
            layer.node: form.matrix
            for layer, form in self._forms.items()
            if _is_plain_product(layer)
            and len(layer.uses) == 1
            and (form.matrix.whole_rows or not is_head(layer.node, layer.rows))
        }
        self._readers: dict[Value, list[Layer]] = {}
        for layer in filter(_is_plain_product, self._forms):
            self._readers.setdefault(operand(layer.products[0]), []).append(layer)
        if self._bits == 4:
            self._balance()
        if calls:
            self._calibrate(calls)

    def build(self, widened: Collection[Layer] = (), floats: Collection[Layer] = ()) -> Copy:
        """The quantized model. A layer that is `widened` gets 8 bits for 4, and else floats."""
        copy, forms = Copy(self._model), {}
        writer = Writer(copy, self._target)
        for gains, multipliers in self._gains:
            multiply_gains(copy.nodes[gains.node], gains.places, multipliers)
        wide = {x.node for x in self._convolution_layers if x in widened or x in floats}
        self._convolutions.write(copy, wide)
        for layer, form in self._forms.items():
            if layer in floats or (layer in widened and form.matrix.bits == 8):
                writer.write_floats(layer, form)
            elif layer in widened:
                forms[layer] = replace(form, matrix=form.matrix.with_8_bits())
            else:
                forms[layer] = form
        writer.write(forms)
        for layer in self._convolution_layers:
            factors = self._convolutions.factors_of(layer.node)
            copy.taps[layer] = Tap(operand(copy.nodes[layer.node]), factors)
        for layer, form in self._forms.items():
            if layer.products:
                x = writer.inputs.get(layer)
                x = operand(copy.nodes[layer.products[0]]) if x is None else x
                factors = None if form.needs_multiplying else form.matrix.column_divisors
                copy.taps[layer] = Tap(x, factors)
        return copy

    def _form(self, layer: Layer) -> Form | None:
        rows = layer.rows
        is_small = rows.size < _SMALLEST or rows.shape[1] < BLOCKS[4]
        if is_small or layer.dtype not in self._target.activation_types:
            return None
        if self._choices.rounds_input_of(layer):
            return Form(Quantized(rows, 8, layer.dtype, whole_rows=True))
        found = (outlying_gains(node, rows) for node in layer.products)
        gains = next((gains for gains in found if gains is not None), None)
        # Only products run faster with fewer bits, so the others keep more.
        keeps_more = not layer.products or gains is not None
        matrix = Quantized(rows, 8 if keeps_more else self._bits, layer.dtype)
        if gains is not None:
            matrix.divide_columns(1 / gains)
        return Form(matrix, needs_multiplying=gains is not None)

    def _balance(self) -> None:
        for x, layers in self._readers.items():
            place = absorber(x, self._products) if x.dtype == DataType.FLOAT else None
            matrices = [self._forms[layer].matrix for layer in layers]
            if place is not None and (factors := typical_sizes(matrices)) is not None:
                self._apply(factors, layers, place)

    def _apply(self, factors: Array, layers: Sequence[Layer], place: Gains | Rows | None) -> None:
        if isinstance(place, Gains):
            self._gains.append((place, factors))
        elif isinstance(place, Rows):
            place.matrix.multiply_rows(place.start, factors)
        for form in map(self._forms.__getitem__, layers):
            form.matrix.divide_columns(factors)
            form.needs_multiplying = place is None

    def _calibrate(self, calls: Sequence[Feeds]) -> None:
        widths = {x: layers[0].rows.shape[1] for x, layers in self._readers.items()}
        images = self._convolutions.watched
        for value, seen in observe(self._model, calls, widths, images, self._target):
            if seen.axis == 1:
                self._convolutions.learn(value, seen, self._shelf)
            elif seen.count:
                self._fit(value, seen)
        self._convolutions.prepare(self._shelf)

    def _fit(self, x: Value, seen: Statistics) -> None:
        """Smooth and round the products that read `x`."""
        samples = seen.take_samples()
        on_integers = [layer for layer in self._readers[x] if self._forms[layer].matrix.whole_rows]
        smoothed = self._readers[x] if self._choices.smooths_blocks else on_integers
        if own := [layer for layer in smoothed if layer.node in self._products]:
            self._smooth(x, own, seen, samples)
        feedbacks: dict[int, Feedback] = {}
        for layer in self._readers[x]:
            form = self._forms[layer]
            divisors = form.matrix.column_divisors
            factors = np.ones(1, np.float32) if divisors is None else divisors
            if id(divisors) not in feedbacks:
                feedbacks[id(divisors)] = Feedback(samples, factors)
            form.matrix.calibrate(feedbacks[id(divisors)], seen.mean * factors, self._shelf)
            if layer in on_integers and self._choices.has_static_products:
                form.input_range = Range.covering(seen.low * factors, seen.high * factors)

    def _smooth(self, x: Value, layers: list[Layer], seen: Statistics, samples: Array) -> None:
        step = max(1, sum(layer.rows.shape[0] for layer in layers) // _ROWS_TO_JUDGE)
        matrices = [self._forms[layer].matrix for layer in layers]
        rows = np.concatenate([part[::step] for matrix in matrices for part in matrix.float_rows()])
        energies = np.einsum("ij,ij->j", samples, samples, dtype=float) / len(samples)
        smoothing = smooth(seen.low, seen.high, energies, rows)
        place = absorber(x, self._products) if len(layers) == len(self._readers[x]) else None
        if smoothing.gain > (1 if place else _WORTH_A_NODE):
            self._apply(smoothing.factors, layers, place)


def _is_plain_product(layer: Layer) -> bool:
    """Whether the weight meets the last axis of just one computed value."""
    if len(layer.products) != 1:
        return False
    (node,) = layer.products
    return not node.attributes.get("transA") and operand(node).const_value is None
