"""The IR beside onnx-ir: protobuf both ways, inlining, and files. Run: python benchmarks/ir.py"""

import gc
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import onnx_ir
from onnx import helper
from onnx_ir.passes.common import InlinePass

from onnxsmith import ir


def seconds(job, prepare=lambda: None, repeat=3):
    """The best time of `job(prepare())`."""
    times = []
    for _ in range(repeat):
        argument = prepare()
        gc.collect()
        start = time.perf_counter()
        job(argument)
        times.append(time.perf_counter() - start)
    return min(times)


def chain(count, make_node, functions=()):
    infos = [helper.make_tensor_value_info(f"v{i}", 1, ["n", 64]) for i in range(count + 1)]
    nodes = [make_node(i, f"v{i}", f"v{i + 1}") for i in range(count)]
    graph = helper.make_graph(nodes, "chain", infos[:1], infos[-1:], value_info=infos[1:-1])
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("local", 1)]
    return helper.make_model(graph, opset_imports=opsets, functions=functions, ir_version=10)


def operators(count):
    def make_node(i, x, y):
        if i % 3:
            return helper.make_node("Add", [x, "v0"], [y], name=f"n{i}")
        return helper.make_node("LeakyRelu", [x], [y], name=f"n{i}", alpha=0.1)

    return chain(count, make_node)


def calls(count):
    block = onnx.parser.parse_function(
        """<domain: "local", opset_import: ["": 20]> block <slope> (x) => (y) {
        a = Mul(x, x) b = LeakyRelu <alpha: float = @slope> (a) c = Tanh(b) d = Neg(c)
        y = Add(x, d) }"""
    )
    return chain(
        count,
        lambda i, x, y: helper.make_node("block", [x], [y], domain="local", slope=0.1),
        [block],
    )


def show(job, ours, other, name="onnx-ir"):
    print(f"{job:44} {ours:8.3f} s   {name} {other:8.3f} s   {other / ours:7.1f}x", flush=True)


def graphs():
    proto = operators(100_000)
    show(
        "protobuf to IR and back, 100,000 nodes",
        seconds(lambda _: ir.to_proto(ir.from_proto(proto))),
        seconds(lambda _: onnx_ir.to_proto(onnx_ir.from_proto(proto))),
    )
    few, many = calls(2_000), calls(20_000)
    ours = seconds(ir.inline, lambda: ir.from_proto(few))
    show("inline 2,000 calls", ours, seconds(InlinePass(), lambda: onnx_ir.from_proto(few), 1))
    tenfold = seconds(ir.inline, lambda: ir.from_proto(many))
    print(f"{'inline 20,000 calls':44} {tenfold:8.3f} s   {tenfold / ours:.1f} times as long")


def files(folder):
    arrays = [np.ones((3072, 768) if i % 2 else (768, 3072), np.float32) for i in range(46)]
    views = [array.T for array in arrays]
    graph = ir.Graph(initializers=[ir.constant(view) for view in views])
    model = ir.Model(graph, opset_imports={"": 20})
    values = [
        onnx_ir.Value(name=f"w{i}", const_value=onnx_ir.Tensor(v)) for i, v in enumerate(views)
    ]
    graph = onnx_ir.Graph([], [], nodes=[], initializers=values, opset_imports={"": 20})
    peer = onnx_ir.Model(graph, ir_version=10)
    source, target = folder / "source.onnx", folder / "target.onnx"
    ir.save(model, source)

    def timed(job):
        return seconds(job, lambda: target.unlink(missing_ok=True))

    def write(_):
        with target.open("wb") as file:
            file.writelines(arrays)

    ours = timed(lambda _: ir.save(model, target))
    show("save 434 MB of transposed weights", ours, timed(lambda _: onnx_ir.save(peer, target)))
    show("", ours, timed(write), "write()")
    show(
        "load and save 434 MB",
        timed(lambda _: ir.save(ir.load(source), target)),
        timed(lambda _: onnx_ir.save(onnx_ir.load(source), target)),
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        files(Path(folder))
    graphs()
