"""Damaged files load or get a clear error. Set ONNXSMITH_MUTATIONS for a longer run."""

import io
import json
import os
import random

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError

from onnxsmith import ir
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ir.io import wire

MUTATIONS = int(os.environ.get("ONNXSMITH_MUTATIONS", 400))
TEXT = """<ir_version: 10, opset_import: ["": 20, "l": 1], metadata_props: ["a": "b"]>
g (float[N, 2] x, bool c, seq(float[2]) s, map(int64, float) m) => (float[N, 2] y)
<int64[2] k = {1, 2}, string[1] t = {"s"}, float16[1] h = {1}, int4[3] n = {1, 2}> {
    a = l.f <s = 2.0, list = [1, 2]> (x)
    y = If(c) <then_branch = t () => (float[N, 2] r) { r = Reshape(a, k) },
               else_branch = e () => (float[N, 2] r) { r = Constant <value = float[1] {1}> () }>
}
<domain: "l", opset_import: ["": 20]> f <s> (p) => (q) { q = LeakyRelu <alpha: float = @s> (p) }"""


def seed_model(large):
    model = ir.parse(TEXT)
    sparse = ir.SparseTensor(ir.tensor([1.0]), ir.tensor([2]), (4,))
    if large:
        model.graph.initializers += [ir.constant(np.ones(256, "f")), ir.constant(sparse)]
        constant = model.graph.nodes()[1].subgraphs[1].nodes()[0]
        constant.attributes["value"] = ir.tensor(np.ones(256, "f"))
    return model


def mutated(data, rng):
    data = bytearray(data)
    structure = [i for i in range(len(data)) if b"\0\0\x80?" not in data[max(0, i - 3) : i + 4]]
    while True:
        copy = data.copy()
        for _ in range(rng.choice([1, 1, 1, 2, 4])):
            at, other = rng.choice(structure), rng.choice(structure)
            width, new = rng.choice(
                [
                    (1, rng.randbytes(1)),
                    (1, bytes([data[at] ^ 1 << rng.randrange(8)])),
                    (1, bytes([data[at] ^ 1 << rng.randrange(3)])),
                    (rng.randrange(1, 9), b""),
                    (0, data[other : other + rng.randrange(1, 40)]),
                    (10, b"\xff" * 9 + b"\x01"),
                    (0, b"9" * 12),
                    (len(data), b""),
                ]
            )
            copy[at : at + width] = new
        yield bytes(copy)


def use(path):
    model = ir.load(path)
    json.dumps(ir.summarize(model))
    str(model)
    ir.save(ir.inline(ir.clone(model)), file := io.BytesIO())
    onnx.ModelProto.FromString(file.getvalue())


@pytest.mark.parametrize("name", ["m.onnx", "external.onnx", "m.onnxtxt", "m.textproto", "m.json"])
def test_a_damaged_file_loads_or_is_refused(tmp_path, name):
    source = tmp_path / name
    ir.save(seed_model(name.endswith(".onnx")), source, external_data=name == "external.onnx")
    loaded = 0
    for index, data in zip(range(MUTATIONS), mutated(source.read_bytes(), random.Random(name))):
        (path := source.with_stem(str(index))).write_bytes(data)
        try:
            use(path)
            loaded += 1
        except OnnxsmithError:
            pass
        path.unlink()
    assert 0 < loaded < MUTATIONS


def test_the_walker_keeps_the_meaning_that_protobuf_finds():
    original = ir.to_proto(seed_model(True)).SerializeToString()
    for _, data in zip(range(MUTATIONS), mutated(original, random.Random(0))):
        view = memoryview(data)
        try:
            pieces = wire.edit_tensors(view, lambda start, end, _, view=view: [view[start:end]])
            expected = onnx.ModelProto.FromString(data)
        except DecodeError:
            continue
        found = onnx.ModelProto.FromString(b"".join(pieces))
        assert found.SerializeToString() == expected.SerializeToString()
