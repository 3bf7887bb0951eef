"""The optimizer beside its peers, and how its cost grows.

Run: python benchmarks/optimize.py [FILE...]
"""

import gc
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnxscript.optimizer
import onnxsim
import onnxslim
from onnxscript import ir as onnx_ir

import onnxsmith
from onnxsmith import ir, ops
from onnxsmith.ops import op

TOOLS = {
    "onnxsmith": lambda a, b: onnxsmith.save(onnxsmith.optimize(onnxsmith.load(a)), b),
    "onnxscript": lambda a, b: onnx_ir.save(onnxscript.optimizer.optimize(onnx_ir.load(a)), b),
    "onnxslim": lambda a, b: onnxslim.slim(str(a), str(b)),
    "onnxsim": lambda a, b: onnx.save(onnxsim.simplify(str(a))[0], b),
}


def transformer(layers, width):
    """Attention layers as a tracing exporter writes them, with each size read anew."""
    rng = np.random.default_rng(0)

    def linear(x):
        weight = rng.standard_normal((width, width), np.float32) / np.float32(width)
        return x @ op.Transpose(weight) + rng.standard_normal(width, np.float32)

    def reshaped(x, *tail):
        sizes = [op.Unsqueeze(op.Gather(op.Shape(x), axis), [0]) for axis in (0, 1)]
        return op.Reshape(x, op.Concat(*sizes, list(tail), axis=0))

    def heads(x):
        return op.Transpose(reshaped(linear(x), -1, width // 4), perm=[0, 2, 1, 3])

    x = ir.Value("x", ir.DataType.FLOAT, (*map(ir.dims.symbol, ("batch", "length")), width))
    graph = ir.Graph([x], name="transformer")
    with ops.GraphBuilder(graph, {"": 20}):
        for _ in range(layers):
            scores = op.Softmax((heads(x) * 0.125) @ op.Transpose(heads(x), perm=[0, 1, 3, 2]))
            mixed = reshaped(op.Transpose(op.Dropout(scores) @ heads(x), perm=[0, 2, 1, 3]), -1)
            x = op.Tanh(x + op.Cast(linear(mixed), to=ir.DataType.FLOAT))
        graph.add_output(x, "y")
    return ir.Model(graph, opset_imports={"": 20})


def seconds(job, *arguments):
    gc.collect()
    start = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - start


def beside_peers(source, target):
    for name, tool in TOOLS.items():
        taken = seconds(tool, source, target)
        nodes = len(onnxsmith.load(target).graph)
        print(f"{source.name:24} {name:12} {taken:8.2f} s {nodes:7} nodes", flush=True)


def growth():
    times = []
    for layers in (100, 1000):
        model = transformer(layers, 8)
        times.append(min(seconds(onnxsmith.optimize, ir.clone(model)) for _ in range(3)))
        print(f"{len(model.graph):,} nodes in memory: {times[-1]:.2f} s", flush=True)
    print(f"ten times the nodes take {times[1] / times[0]:.1f} times as long")


if __name__ == "__main__":
    growth()
    with tempfile.TemporaryDirectory() as folder:
        sources = [Path(name) for name in sys.argv[1:]]
        if not sources:
            sources = [Path(folder, "transformer.onnx")]
            onnxsmith.save(transformer(12, 768), sources[0])
        for source in sources:
            beside_peers(source, Path(folder, "optimized.onnx"))
