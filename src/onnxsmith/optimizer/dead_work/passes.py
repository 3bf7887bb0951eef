"""The passes that skip dead work, and the account of what they did."""

from __future__ import annotations

from dataclasses import dataclass

from onnxsmith import diagnostics
from onnxsmith.diagnostics import Level
from onnxsmith.diagnostics.diagnostic import printable
from onnxsmith.ir import Graph, Model
from onnxsmith.optimizer.dead_work.assumptions import sizes_of_full_inputs
from onnxsmith.optimizer.dead_work.axes import shape_of
from onnxsmith.optimizer.dead_work.editing import editing, input_sizes
from onnxsmith.optimizer.dead_work.flow import Blocked, Flow, PerTokenOutput, Tokens, Unmasked
from onnxsmith.optimizer.dead_work.packing import Packer
from onnxsmith.optimizer.dead_work.slices import push_slices
from onnxsmith.optimizer.dead_work.zeros import Padding, find_padding


@dataclass
class DeadWork:
    """How many matrix products run on the selected rows alone, and how many skip padding.

    `obstacle` says why padding is still computed, and `padding` which outputs have zeros for it.
    """

    narrowed: int = 0
    packed: int = 0
    obstacle: str | None = None
    padding: Padding | None = None

    def zero_padding(self, model: Model) -> None:
        with sizes_of_full_inputs(model):
            self.padding = find_padding(model)
        self.padding.zero_outputs(model)

    def push_slices(self, model: Model) -> bool:
        with sizes_of_full_inputs(model):
            self.narrowed = push_slices(model)
        return self.narrowed > 0

    def pack_tokens(self, model: Model, *, by_sequence: bool = True) -> bool:
        obstacles: list[Blocked] = []
        with sizes_of_full_inputs(model):
            for tokens in _candidates(model):
                try:
                    self.packed += _pack(model, tokens, by_sequence)
                except Blocked as blocked:
                    is_masked = any(value.shape == tokens for value in model.graph.inputs)
                    if is_masked and not isinstance(blocked, Unmasked):
                        obstacles.append(blocked)
        if not obstacles and not self.packed:
            obstacles = self._other_obstacles(model.graph)
        if obstacles:
            self._note(obstacles[0])
        return self.packed > 0

    def _other_obstacles(self, graph: Graph) -> list[Blocked]:
        """Why the analysis found no layer to start from, if users may have hoped for one."""
        masks = {value.shape for value in graph.inputs if value.rank == 2}
        for node in graph:
            shape = node.outputs[0].shape if node.op_type == "DynamicQuantizeLinear" else None
            if shape and len(shape) == 3 and shape[:2] in masks:
                return [Blocked("DynamicQuantizeLinear takes its scale from padding too")]
        if self.padding is None:
            return []
        return [Blocked("no float layers were found whose every attention has the mask")]

    def _note(self, blocked: Blocked) -> None:
        self.obstacle = str(blocked)
        if self.padding is not None:
            message = f"padding gives zeros, but is still computed: {blocked}"
            diagnostics.report("padding-computed", message, level=Level.WARNING)
        elif isinstance(blocked, PerTokenOutput):
            self.obstacle += "; see the options skip_padding and outputs"

    def __str__(self) -> str:
        return "\n".join(self.summary())

    def summary(self) -> list[str]:
        """No lines, if there is nothing to say."""
        skipped, lines = [], []
        if self.packed:
            skipped.append(f"padding in {_products(self.packed)}")
        if self.narrowed:
            skipped.append(f"rows that no output reads in {_products(self.narrowed)}")
        if skipped:
            lines.append(f"skipped: {', and '.join(skipped)}")
        if self.obstacle:
            lines.append(f"padding is computed: {self.obstacle}")
        if self.padding and self.padding.outputs:
            mask, value, outputs = self.padding
            lines.append(f"zeros where {mask} is {value}: {', '.join(outputs)}")
        return [printable(line) for line in lines]


def _products(count: int) -> str:
    return "1 matrix product" if count == 1 else f"{count} matrix products"


def _pack(model: Model, tokens: Tokens, by_sequence: bool) -> int:
    with editing(model, "pack_tokens"):
        nodes = model.graph.nodes()
        flow = Flow(model.graph, tokens, input_sizes(model))
        if not flow.layers or not (flow.masks or flow.wipes):
            return 0
        return Packer(flow, by_sequence=by_sequence).run(nodes)


def _candidates(model: Model) -> list[Tokens]:
    """The sizes of the inputs that could be masks, and the first two of the matrix products."""
    products = (node.outputs[0] for node in model.graph if node.op_type == "MatMul")
    values = [x for x in model.graph.inputs if x.rank == 2] + [x for x in products if x.rank == 3]
    sizes = input_sizes(model)
    found = dict.fromkeys(Tokens(*shape_of(value)[:2]) for value in values)
    return [
        tokens
        for tokens in found
        if tokens.batch != 0 and tokens.length not in (0, 1) and all(map(sizes.can_compute, tokens))
    ]
