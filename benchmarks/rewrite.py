"""Time the same two rules in onnxsmith and in onnxscript's rewriter.

    python benchmarks/rewrite.py [NODES ...]

Each tool gets a graph in its own IR, and the time includes onnxsmith's shape inference.
"""

import sys
import time

import onnx
import onnx_ir
from onnxscript.rewriter import pattern
from onnxscript.rewriter import rewrite as peer_rewrite

from onnxsmith import ir, rewrite, rule
from onnxsmith.ops import op

BLOCK = """
    a{0} = Transpose<perm=[1, 0, 2]>(x{0})  b{0} = Transpose<perm=[1, 0, 2]>(a{0})
    c{0} = Div(b{0}, root2)  d{0} = Erf(c{0})  e{0} = Add(d{0}, one)  f{0} = Mul(b{0}, e{0})
    g{0} = Mul(f{0}, half)  h{0} = Tanh(g{0})  i{0} = Mul(h{0}, x{0})  x{1} = Add(i{0}, one)"""


def make_model(nodes):
    blocks = nodes // 10
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 20]>
        chain (float[n, 4, 8] x0) => (float[n, 4, 8] x{blocks})
        <float root2 = {{1.4142135}}, float one = {{1}}, float half = {{0.5}}>
        {{ {"".join(BLOCK.format(i, i + 1) for i in range(blocks))} }}""")


@rule(lambda x, first, second: op.Transpose(op.Transpose(x, perm=first), perm=second))
def merge_transposes(x, first, second):
    return op.Transpose(x, perm=[first[axis] for axis in second])


@rule(lambda x: x * (op.Erf(x / 1.4142135) + 1) * 0.5, exclusive=True)
def gelu(x):
    return op.Gelu(x)


PEER_RULES = [
    pattern.RewriteRule(
        lambda op, x, first, second: op.Transpose(op.Transpose(x, perm=first), perm=second),
        lambda op, x, first, second: op.Transpose(x, perm=[first.value[i] for i in second.value]),
    ),
    pattern.RewriteRule(
        lambda op, x: x * (op.Erf(x / 1.4142135) + 1) * 0.5, lambda op, x: op.Gelu(x)
    ),
]


def measure(function, model, rules):
    start = time.process_time()
    left = len(function(model, rules).graph)
    return time.process_time() - start, left


if __name__ == "__main__":
    print(f"{'nodes':>8} {'onnxsmith':>10} {'left':>7} {'onnxscript':>11} {'left':>7} {'ratio':>6}")
    for nodes in map(int, sys.argv[1:] or (2_500, 25_000)):
        proto = make_model(nodes)
        ours, left = measure(rewrite, ir.from_proto(proto), [merge_transposes, gelu])
        peer, peer_left = measure(peer_rewrite, onnx_ir.from_proto(proto), PEER_RULES)
        print(f"{nodes:8} {ours:9.3f}s {left:7} {peer:10.3f}s {peer_left:7} {peer / ours:5.1f}x")
