"""A damaged file decompiles to valid Python, or gets one of our errors."""

import ast
import random

import pytest
from google.protobuf.message import Message

from onnxsmith import ir
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.language import decompile

MODEL = """
<ir_version: 10, opset_import: ["": 20, "local": 1]>
main (float[n, 4] x, int64 turns, bool flag, seq(float[2]) items) => (float[n, 4] y, int64[2] s)
<float[4] w = {1, 2, 3, 4}, int64[2] shape = {-1, 4}, string[1] word = {"a"}> {
    one = Constant<value = float {1}>()
    axes = Constant<value_ints = [0]>()
    a = Add(x, w)
    b = Reshape(a, shape)
    left, right = Split<axis = 1, num_outputs = 2>(b)
    c = Concat<axis = 1>(right, left)
    d = local.scale<factor = 2.0>(c)
    e = If(flag) <
        then_branch = yes () => (float[n, 4] p) { p = Mul(d, one) },
        else_branch = no () => (float[n, 4] q) { q = Transpose<perm = [0, 1]>(d) }
    >
    f = Loop(turns, "", e) <body = turn (int64 i, bool go, float[n, 4] v) => (bool on, u) {
        on = Identity(go)
        total = ReduceSum(v, axes)
        u = Sub(v, total)
    }>
    y = Cast<to = 1>(f)
    s = Shape(y)
}
<domain: "local", opset_import: ["": 20]>
scale <factor: float = 1.0> (t) => (r) {
    k = Constant<value_float: float = @factor>()
    r = Mul(t, k)
}
"""
LAYERS = """
<ir_version: 10, opset_import: ["": 18]>
main (float[n, 1, 4, 4] x, int64[2] i) => (float[?, ?] y)
<float[1, 1, 1, 2] w = {1, 2}, int64[1] one = {1}, int64[1] two = {2}, int64 k = {3},
 float[4] scales = {1, 1, 2, 2}, int64[8] pads = {0, 0, 1, 1, 0, 0, 1, 1}> {
    a = Conv<strides = [1, 1], pads = [0, 0, 0, 1], group = 1>(x, w)
    b = MaxPool<kernel_shape = [2, 2], strides = [2, 2], auto_pad = "VALID">(a)
    c = Resize<mode = "nearest">(b, "", scales)
    d = Pad(c, pads)
    e = Slice(d, one, two, two, one)
    f = Gather<axis = 3>(e, i)
    g = Flatten<axis = 2>(f)
    h = Einsum<equation = "ij,kj->ik">(g, g)
    top, places = TopK(h, one)
    r = Range(k, k, k)
    z = ConstantOfShape<value = float[1] {1}>(two)
    t = Expand(top, two)
    u = Unsqueeze(t, one)
    last, y = Scan(z, u) <num_scan_inputs = 1, body = step (s, row) => (next, out) {
        next = Identity(s)
        out = Squeeze(row)
    }>
}
"""
NUMBERS = [-1, 0, 1, 2, 3, 4, 5, 7, 8, 9, 11, 13, 16, 22, 99, 2**31 - 1]
WORDS = ["", "x", "a", "one", "t", "local", "scale", "Constant", "If", "Loop", "Add", "Split"]
WORDS += ["value", "to", "factor", "body", "ai.onnx.ml", "a\n'\"\0", "class"]


def messages(message):
    yield message
    for field, held in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for inner in [held] if isinstance(held, Message) else held:
                yield from messages(inner)


def change_a_field(proto, rng):
    if not (filled := [x for x in messages(proto) if x.ListFields()]):
        return
    message = rng.choice(filled)
    field, held = rng.choice(message.ListFields())
    new = rng.choice(WORDS if field.type == field.TYPE_STRING else NUMBERS)
    if field.type == field.TYPE_ENUM:
        new = rng.choice(field.enum_type.values).number
    elif field.type == field.TYPE_BYTES:
        new = rng.randbytes(3)
    if isinstance(held, Message) or rng.random() < 0.2:
        message.ClearField(field.name)
    elif isinstance(held, str | bytes | int | float):
        setattr(message, field.name, new)
    elif field.type == field.TYPE_MESSAGE or rng.random() < 0.3:
        del held[rng.randrange(len(held))]
    else:
        held[rng.randrange(len(held))] = new


def mutated(original, seed):
    rng = random.Random(seed)
    if seed % 3 == 0:
        data = bytearray(original.SerializeToString())
        for _ in range(rng.randint(1, 2)):
            data[rng.randrange(len(data))] = rng.randrange(256 if seed % 2 else 24)
        return bytes(data)
    proto = type(original).FromString(original.SerializeToString())
    for _ in range(rng.randint(1, 4)):
        change_a_field(proto, rng)
    return proto.SerializeToString()


@pytest.mark.parametrize("text", [MODEL, LAYERS], ids=["control flow", "layers"])
def test_no_raw_exception_escapes(tmp_path, text):
    original = ir.to_proto(ir.parse(text))
    path = tmp_path / "m.onnx"
    written = 0
    for seed in range(600):
        path.write_bytes(mutated(original, seed))
        try:
            source = decompile(path)
        except OnnxsmithError:
            continue
        compile(source, f"seed {seed}", "exec", ast.PyCF_ONLY_AST)
        written += 1
    assert written > 40


def test_an_attribute_of_the_wrong_type_is_named():
    model = ir.parse(MODEL)
    next(x for x in model.graph if x.op_type == "Loop").set_attribute("body", 3)
    with pytest.raises(OnnxsmithError, match="Loop takes GRAPH for 'body', and has INT"):
        decompile(model)


def test_the_script_never_replaces_the_models_data(tmp_path):
    model = ir.parse(MODEL)
    model.graph.initializers.append(ir.constant([1.0] * 500))
    ir.save(model, tmp_path / "m.onnx", external_data=True)
    with pytest.raises(OnnxsmithError, match="holds the weights of"):
        decompile(tmp_path / "m.onnx", tmp_path / "m.onnx.data")
