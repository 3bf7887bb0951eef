"""Ties, noise, offsets and untaken code excuse no fault, and raise no false alarm."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn, rand, randn

import onnxsmith
from onnxsmith import VerificationError, diagnostics, ir, ops
from onnxsmith.exporter.verification import noise
from onnxsmith.exporter.verification.cases import Case, replay_of
from onnxsmith.ops import op
from onnxsmith.verifier import running

aten = torch.ops.aten
COSINE = {aten.sin.default: lambda x: op.Cos(x)}
SLIGHTLY_OFF = {aten.sin.default: lambda x: op.Sin(x) * 1.01}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def detector(boxes, logits):
    scores, best = (logits * 1e-5).exp().softmax(-1).amax(-1).topk(300)
    return torch.cat([(boxes.sin() * 20 + boxes)[best], scores[:, None]], -1)


def filtered_detector(boxes, logits):
    found = detector(boxes, logits)
    return found[found[:, 4] > found[:, 4].median()]


def looping(x, count):
    step = lambda i, x: (i + 1, x.sin() + 1)
    return torch.while_loop(lambda i, x: i < count, step, (torch.tensor(0), x))[1]


def branching_in_a_loop(x):
    def step(i, x):
        return i + 1, torch.cond(x.sum() > 50, lambda x: x.sin(), lambda x: x + 1, (x,))

    return torch.while_loop(lambda i, x: i < 2, step, (torch.tensor(0), x))[1]


def noisy_loop(x):
    step = lambda i, x: (i + 1, x.sin() + torch.randn_like(x))
    return torch.while_loop(lambda i, x: i < 3, step, (torch.tensor(0), x))[1]


def attention(x):
    return F.scaled_dot_product_attention(x, x, x.sin(), dropout_p=0.3)


DETECTIONS = lambda: (rand(900, 4) * 640, randn(900, 3))
# Each has a sine, and shapes of its inputs or a function that makes them.
MODELS = {
    "a detector": (detector, DETECTIONS),
    "a detector with a threshold": (filtered_detector, DETECTIONS),
    "argmax": (lambda x: x.sin().argmax(-1), (1, 2)),
    "a flag": (lambda x: x.sin() > 5, (9,)),
    "rounding": (lambda x: (x.sin() * 1e6).floor(), (99,)),
    "an offset": (lambda x: x.sin() + 1e3, (8,)),
    "an offset for each column": (lambda x: x.sin() * 30 + torch.arange(1, 9) * 1e4, (4, 8)),
    "an offset on one number": (lambda x: x.sin().sum() * 9 + 1e3, (1,)),
    "beside half precision": (lambda x: (x.sin(), x.bfloat16() * 2), (8,)),
    "dropout": (lambda x: F.dropout(x.sin(), 0.5, True), (4, 8)),
    "dropout of channels": (lambda x: F.dropout2d(x, 0.5, True).sin(), (2, 8, 3, 3)),
    "dropout in attention": (attention, (1, 2, 5, 4)),
    "noise in place": (lambda x: x.sin() + torch.empty_like(x).uniform_(-9, 9), (8,)),
    "a mask": (lambda x: torch.bernoulli(x.sigmoid()) * x.sin(), (30,)),
    "sampling": (lambda x: torch.multinomial((x.sin() * 3).softmax(-1), 1), (4, 9)),
    "a shuffle": (lambda x: x.sin()[torch.randperm(len(x))], (9,)),
    "gumbel": (lambda x: F.gumbel_softmax(x.sin()), (4, 9)),
    "an empty filter": (lambda x: x[x > 123].sin(), (9,)),
    "the sum of an empty filter": (lambda x: x[x > 123].sin().sum(), (9,)),
    "a rate": (
        lambda x, rate: x.sin() if rate.item() == 16000 else x.exp(),
        lambda: (randn(8), torch.tensor(8000)),
    ),
    "a side out of reach": (lambda x: x.sin() if x.sum() == 12.345 else x.exp(), (3,)),
    "a loop that is not entered": (looping, lambda: (randn(4), torch.tensor(0))),
    "a branch in a loop": (branching_in_a_loop, (4,)),
    "noise in a loop": (noisy_loop, (4,)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_honest_export_is_verified_and_a_fault_is_caught(name, tmp_path):
    model, inputs = MODELS[name]
    example = inputs() if callable(inputs) else (randn(inputs),)
    assert (honest := onnxsmith.export(model, example).verification), str(honest)
    for table in (COSINE, SLIGHTLY_OFF):
        with pytest.raises(VerificationError) as raised:
            onnxsmith.export(model, example, custom_translation_table=table, artifacts_dir=tmp_path)
        if table is COSINE:
            assert raised.value.code == "wrong-lowering", str(raised.value)


def test_what_nothing_reaches_is_inconclusive(tmp_path):
    never = lambda x: x[x.cos() > 2].sin()
    with pytest.warns(UserWarning, match="inconclusive"):
        program = onnxsmith.export(never, (rand(5),), tmp_path / "m.onnx")
    assert not program.verification and str(program.verification).startswith("inconclusive")
    assert (tmp_path / "m.onnx").exists()


def test_rejection_sampling_does_not_hang(monkeypatch):
    def sample(x):
        return torch.while_loop(lambda x: x.sum() > 0.05, lambda x: (torch.rand_like(x),), (x,))

    monkeypatch.setattr(noise, "_MOST_DRAWS", 20)
    with pytest.warns(UserWarning, match="waits for other random numbers"):
        assert not onnxsmith.export(sample, (torch.ones(1),)).verification


def test_a_model_that_fails_on_its_example_is_not_written(tmp_path):
    with pytest.raises(VerificationError, match="example-fails"):
        onnxsmith.export(nn.Embedding(3, 2), (torch.tensor([7]),), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir())


def test_a_graph_that_runs_out_of_memory_is_wrong():
    greedy = {aten.sin.default: lambda x: op.ReduceSum(op.Tile(op.Sin(x), [2**44])) + x}
    with pytest.raises(VerificationError, match="fails to run"):
        onnxsmith.export(torch.sin, (rand(4),), custom_translation_table=greedy)


def test_a_graph_that_fails_only_when_empty_gets_an_input_check(tmp_path):
    table = {aten.sin.default: lambda x: op.Sin(x) + op.Gather(x, 0) * 0}
    program = onnxsmith.export(
        *(lambda x: x[1:].sin(), (rand(4),), tmp_path / "m.onnx"),
        dynamic_shapes=({0: "n"},),
        custom_translation_table=table,
    )
    assert program.verification
    assert "empty" in ir.load(tmp_path / "m.onnx").metadata_props["onnxsmith.input_checks"]
    with pytest.raises(onnxsmith.ExportError, match="input-check"):
        program(rand(1))


def test_the_users_tolerance():
    export = lambda **bounds: onnxsmith.export(
        torch.sin, (rand(4),), custom_translation_table=SLIGHTLY_OFF, **bounds
    )
    assert export(rtol=0.02).verification and export(atol=0.02).verification
    with pytest.raises(VerificationError):
        export(rtol=0.001)


def test_a_fault_of_the_runtimes_rewrites_is_caught(monkeypatch):
    class Miscompiling(ops.Session):
        def __init__(self, model, optimize=False, **options):
            super().__init__(model, optimize=optimize, **options)
            self.error = float(optimize)

        def run(self, feeds):
            return [result + self.error for result in super().run(feeds)]

    monkeypatch.setattr(ops, "Session", Miscompiling)
    with pytest.raises(VerificationError, match="runtime-differs"):
        onnxsmith.export(torch.sin, (rand(4),))


def test_the_verdict_says_when_the_session_was_no_default_one(monkeypatch):
    export = lambda: str(onnxsmith.export(nn.Linear(3, 3), (rand(3),)).verification)
    assert "default session" not in export()
    monkeypatch.setattr(running, "DEFAULT_SESSION_BYTES", 1)
    assert "not in a default session" in export()


def _swap_operands(program):
    node = program.model.graph.nodes()[-1]
    node.set_inputs(node.inputs[::-1])


def _swap_operator(program):
    program.model.graph.nodes()[-1].op_type = "Sub"


@pytest.mark.parametrize(
    "change",
    [
        lambda program: program.optimize(),
        lambda program: program.quantize("fp16"),
        lambda program: program.apply_weights({"bias": rand(3)}),
        _swap_operands,
        _swap_operator,
    ],
)
def test_a_changed_program_is_no_longer_verified(change, tmp_path):
    with diagnostics.muted():
        program = onnxsmith.export(nn.Linear(3, 3), (rand(2, 2, 3),))
    program.save(tmp_path / "m.onnx")
    program(rand(2, 2, 3))
    program.release()
    assert program.verification
    change(program)
    assert program.verification is None


def test_pytorchs_own_error_in_a_constant_group_is_no_fault():
    x = 100 * torch.randn(2, 32, 1, generator=torch.Generator().manual_seed(0))
    norm = torch.nn.GroupNorm(32, 32).eval()
    torch.nn.init.constant_(norm.bias, 0.01)
    program = onnxsmith.export(norm, (x,))
    assert program.verification and (program(x)[0] == norm.bias[0]).all()


def test_a_replay_lets_large_values_go_after_their_last_use():
    def forward(x):
        first = x.sin()
        second = first.cos()
        return second.exp() + first if x.sum() > 0 else second

    x = rand(2**17)
    trace = onnxsmith.export(forward, (x,)).assembly.trace
    for given in (-x, x):
        replay = replay_of(trace, Case("", [given], {}))
        replay.keep_only(trace.results)
        torch.testing.assert_close(replay.values(trace.results), [forward(given)])
    held = [value for values in replay.results.values() for value in values]
    assert any(value.is_meta for value in held)
