"""What verification checks, what it must not object to, and what it leaves untouched."""

import copy
import queue
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnxsmith
from onnxsmith import diagnostics
from onnxsmith.exporter.verification import checking
from onnxsmith.ops import Opset

AXES = {0: "batch", 1: "seq"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def inputs_seen(function, *args, **options):
    """The real calls that verification makes, which must all pass."""
    calls = queue.SimpleQueue()  # a list would be put back as it was, like the model's own state

    def spy(*tensors):
        if not torch.compiler.is_compiling():
            calls.put([tensor.clone() for tensor in tensors])
        return function(*tensors)

    assert onnxsmith.export(spy, args, **options).verification
    return [calls.get() for _ in range(calls.qsize())]


def codes(program):
    return [found.code for found in program.diagnostics]


def test_derived_inputs_are_valid_and_varied():
    table = torch.randn(50, 4)
    ids, mask = torch.randint(10, 20, (2, 6)), torch.ones(2, 6, dtype=torch.int64)
    embed = lambda ids, mask: F.embedding(ids, table) * mask[..., None]
    calls = inputs_seen(embed, ids, mask, dynamic_shapes=((AXES, AXES),))
    shapes = {tuple(ids.shape) for ids, _ in calls}
    assert {(2, 6), (1, 1), (1, 6), (2, 1)} < shapes and any(
        b > 2 and s > 6 and b != s for b, s in shapes
    )
    assert all(ids.min() >= 10 and ids.max() < 20 and mask[:, 0].all() for ids, mask in calls)
    assert any(set(mask.flatten().tolist()) == {0, 1} for _, mask in calls)


def test_bounds_and_derived_axes_are_kept():
    n = torch.export.Dim("n", min=3, max=7)
    add = lambda a, b: a.repeat(2) + b
    calls = inputs_seen(add, torch.rand(7), torch.rand(14), dynamic_shapes=(({0: n}, {0: 2 * n}),))
    assert len(calls) > 2 and all(3 <= len(a) <= 7 and len(b) == 2 * len(a) for a, b in calls)


def test_positions_follow_an_axis_that_shrinks():
    pick = lambda x, at: x[at]
    calls = inputs_seen(
        pick, torch.rand(9), torch.tensor([8, 2]), dynamic_shapes=(({0: "n"}, None),)
    )
    assert any(len(x) == 1 and not at.any() for x, at in calls)


def test_inputs_that_the_model_rejects_are_skipped_and_counted():
    def picky(x):
        if not torch.compiler.is_compiling() and x.shape[0] != 4:
            raise ValueError("only four")
        return x + 1

    program = onnxsmith.export(picky, (torch.rand(4),), dynamic_shapes=({0: "n"},))
    assert len(program.verification.compared) == 1 and "skipped" in str(program.verification)
    assert "partly-verified" in codes(program)
    with pytest.raises(onnxsmith.ExportError, match="only four"):
        onnxsmith.export(
            picky, (torch.rand(4),), dynamic_shapes=({0: "n"},), verify_inputs=[(torch.rand(2),)]
        )


def test_a_branch_out_of_reach_is_reported():
    rare = lambda x: x.sin() if x.sum() == 12.345 else x.cos()
    program = onnxsmith.export(rare, (torch.rand(3),))
    assert program.verification and codes(program) == ["partly-verified"]
    reached = onnxsmith.export(rare, (torch.rand(3),), verify_inputs=[torch.tensor([12.345, 0, 0])])
    assert codes(reached) == []


def test_a_side_out_of_reach_that_gives_no_element_has_nothing_to_compare():
    rare = lambda x: x.new_empty(0) if x.sum() == 12.345 else x.cos()
    program = onnxsmith.export(rare, (torch.rand(3),))
    assert program.verification and codes(program) == ["partly-verified"]


def deep(dtype, depth):
    layers = [
        layer for _ in range(depth) for layer in (nn.Linear(32, 32), nn.LayerNorm(32), nn.GELU())
    ]
    return nn.Sequential(*layers).to(dtype).eval(), torch.randn(5, 32, dtype=dtype)


def chaotic(x):
    for _ in range(12):
        x = (x * 3).sin() * 1.7
    return x


def routed(x):
    weights, experts = (x @ x.T).softmax(-1).topk(2)
    return (x[experts] * weights[..., None]).sum(1), experts


SENSITIVE = {
    "float16": lambda: deep(torch.float16, 12),
    "bfloat16": lambda: deep(torch.bfloat16, 12),
    "float64": lambda: deep(torch.float64, 3),
    "deep": lambda: deep(torch.float32, 100),
    "chaotic": lambda: (chaotic, torch.randn(50, 8)),
    "ties in topk": lambda: (lambda x: x.relu().topk(30), torch.randn(4, 40)),
    "ties in whole numbers": lambda: (
        lambda x: (x.topk(9), x.median(1), x.kthvalue(3)),
        torch.randint(3, (4, 40)).float(),
    ),
    "routing in bfloat16": lambda: (routed, (torch.randn(64, 8) / 3).bfloat16()),
    "cancellation": lambda: (lambda x: (x * 1.1).softmax(-1).sum(-1) - 1, torch.randn(9, 33)),
    "uninitialised": lambda: (lambda x: torch.empty_like(x), torch.randn(9, 33)),
    "sorted input": lambda: (
        lambda x: torch.searchsorted(x, x * 0.9),
        torch.randn(3, 6).sort().values,
    ),
}


@pytest.mark.parametrize("name", SENSITIVE)
def test_no_false_alarm(name):
    model, x = SENSITIVE[name]()
    verification = onnxsmith.export(model, (x,), dynamic_shapes=({0: "n"},)).verification
    assert len(verification.compared) > 2
    assert verification or name == "chaotic"  # whose fused factors change every digit


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.history = nn.BatchNorm1d(3), []
        self.register_buffer("large", torch.zeros(2**17))

    def forward(self, x):
        self.large.add_(1)
        self.history.append(1)
        x.mul_(2)
        return self.norm(x) + self.large[:3], torch.rand_like(x)


def test_the_module_the_inputs_and_the_generators_are_left_alone(tmp_path):
    model, x = Stateful(), torch.randn(4, 3)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state(), random.getstate()))
    program = onnxsmith.export(model, (x,), dynamic_shapes=({0: "n"},))
    assert len(program.verification.compared) > 2 and model.history == []
    after = model.state_dict(), x, torch.get_rng_state()
    torch.testing.assert_close(after, before[:3], rtol=0, atol=0)
    assert random.getstate() == before[3] and torch.backends.mha.get_fastpath_enabled()
    program.save(tmp_path / "model.onnx")  # which refuses weights that were written to


def test_meta_weights_are_unverified():
    model = nn.Linear(3, 3, device="meta")
    program = onnxsmith.export(model, (torch.rand(2, 3),), export_params=False)
    assert not program.verification and "meta device" in program.verification.unverified


def test_an_operator_without_a_kernel_is_unverified(tmp_path):
    table = {torch.ops.aten.sin.default: lambda x: Opset("my.domain", 1).Wave(x)}
    export = lambda: onnxsmith.export(
        torch.sin, (torch.rand(2),), tmp_path / "m.onnx", custom_translation_table=table
    )
    with pytest.raises(onnxsmith.OnnxsmithError), diagnostics.Context(warnings_as_errors=True):
        export()
    assert not list(tmp_path.iterdir())
    program = export()
    assert "Wave" in program.verification.unverified and codes(program) == ["unverified"]


def test_a_model_too_large_for_memory_is_unverified(monkeypatch):
    monkeypatch.setattr(checking, "_memory_bytes", lambda: 50)
    program = onnxsmith.export(nn.Linear(3, 3), (torch.rand(2, 3),))
    assert "memory" in program.verification.unverified


@pytest.mark.parametrize("call", [(torch.rand(3, 3),), (torch.rand(2, 3).double(),), (), {"y": 1}])
def test_bad_verify_inputs(call):
    with pytest.raises(onnxsmith.ExportError):
        onnxsmith.export(nn.Linear(3, 3), (torch.rand(2, 3),), verify_inputs=[call])


@pytest.mark.parametrize("name", ["m.onnx", "mo é.onnx", "a..b.onnx", "model"])
@pytest.mark.parametrize("external_data", [False, True])
def test_large_weights_are_checked_in_the_file_itself(tmp_path, name, external_data):
    model = nn.Sequential(nn.Linear(600, 601), nn.ReLU(), nn.Linear(601, 600))
    path = tmp_path / name
    assert onnxsmith.export(
        model, (torch.rand(2, 600),), path, external_data=external_data
    ).verification
    assert len(list(tmp_path.iterdir())) == 1 + external_data


def test_hooks_that_a_model_installs_once_are_not_installed_twice():
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.hooked = nn.Identity(), False

        def forward(self, x):
            if not self.hooked:
                self.hooked = True
                self.inner.register_forward_hook(lambda module, args, result: result + 1)
            return self.inner(x)

    model = Lazy()
    assert onnxsmith.export(model, (torch.rand(2),)).verification
    assert model(torch.zeros(1)).item() == 1


def test_the_debug_level_records_stages_lowerings_and_passes():
    with diagnostics.Context(diagnostics.Level.DEBUG) as seen:
        onnxsmith.export(nn.Linear(3, 3), (torch.rand(2, 3),), dynamic_shapes=({0: "n"},))
    text = "\n".join(found.message for found in seen.diagnostics)
    assert all(part in text for part in ("capture took", "aten.linear", "f32[n, 3]", "Pipeline"))
