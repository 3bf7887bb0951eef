"""Verifying on another provider. The references are PyTorch, and the CPU for a precision."""

import numpy as np
import pytest
import torch
from hub_kit import BART, LLAMA, saved
from typer.testing import CliRunner
from webgpu_kit import needs_webgpu, right_or_refused

import onnxsmith
from onnxsmith import ops
from onnxsmith.cli import app
from onnxsmith.diagnostics import OnnxsmithError, OnnxsmithWarning
from onnxsmith.hub import export_pretrained
from onnxsmith.hub.generation.decoding import Decoding
from onnxsmith.ops.runtime.openvino_session import OpenVinoSession
from onnxsmith.verifier.decoding import positions

WIDE = LLAMA | {"hidden_size": 64, "head_dim": 32, "intermediate_size": 64, "num_hidden_layers": 1}
ERRORS = {None: 1e-4, "fp16": 0.01, "int8": 0.05, "int4": 0.4}


@needs_webgpu
@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("target", ["onnx", "onnxruntime", "web"])
def test_decoding_a_padded_batch_on_webgpu(tmp_path, target, precision):
    model, out = saved(tmp_path, "LlamaForCausalLM", **WIDE), tmp_path / "out"
    export_pretrained(tmp_path, out, target=target, precision=precision, verify=False)
    check_steps_on_webgpu(model, out, 5, precision, rounding=ERRORS[precision])
    if target != "onnxruntime":  # whose file refuses the driver in software from 32 tokens on
        # At 4 bits a random model is far from PyTorch on some tokens, on the CPU just as much.
        rounding = None if precision == "int4" else ERRORS[precision]
        check_steps_on_webgpu(model, out, 35, precision, rounding)


def check_steps_on_webgpu(model, out, prompt, precision, rounding):
    ids = np.random.default_rng(0).integers(4, 64, (2, prompt + 2))
    mask = np.ones_like(ids)
    mask[0, :2] = 0
    wanted = model(*map(torch.tensor, (ids, mask, positions(mask)))).logits.detach().numpy()
    on_cpu = Decoding(out, {"input_ids": ids})
    on_gpu = Decoding(
        out, {"input_ids": ids}, lambda file: ops.Session(file, optimize=True, provider="webgpu")
    )
    for start, end in [(0, prompt), (prompt, prompt + 1), (prompt + 1, prompt + 2)]:
        got, same_file = (x.step(ids[:, start:end], mask[:, start:end]) for x in (on_gpu, on_cpu))
        size = np.linalg.norm(same_file)
        assert rounding is None or np.linalg.norm(got - wanted[:, end - 1]) < rounding * size
        assert np.linalg.norm(got - same_file) < min(ERRORS[precision], 0.05) * size


@needs_webgpu
@pytest.mark.parametrize("precision", ERRORS)
def test_long_prompts_on_webgpu_are_right_or_refused(tmp_path, precision):
    saved(tmp_path, "LlamaForCausalLM", **WIDE)
    out = tmp_path / "out"
    export_pretrained(tmp_path, out, target="onnxruntime", precision=precision, verify=False)
    for rows, past in [(2, 0), (1, 5)]:
        ids = np.random.default_rng(0).integers(4, 64, (rows, past + 40))
        mask = np.ones_like(ids)
        mask[0, :2] = 0
        on_cpu = Decoding(out, {"input_ids": ids})
        on_gpu = Decoding(
            out, {"input_ids": ids}, lambda x: ops.Session(x, optimize=True, provider="webgpu")
        )
        for decoding in (on_cpu, on_gpu) if past else ():
            decoding.step(ids[:, :past], mask[:, :past])
        wanted = on_cpu.step(ids[:, past:], mask[:, past:])
        with right_or_refused():
            error = np.linalg.norm(on_gpu.step(ids[:, past:], mask[:, past:]) - wanted)
            assert error < min(ERRORS[precision], 0.05) * np.linalg.norm(wanted)


@needs_webgpu
def test_an_encoder_decoder_for_the_web_keeps_its_layers_on_the_gpu(tmp_path):
    saved(tmp_path, "BartForConditionalGeneration", **BART)
    exported = export_pretrained(tmp_path, tmp_path / "out", target="web", provider="webgpu")
    check = exported.deliveries["fp32"].provider_check
    assert check.outcome.ok and not check.fallbacks


@needs_webgpu
def test_nodes_that_fall_back_are_reported():
    with pytest.warns(OnnxsmithWarning, match="1 NonZero"):
        program = onnxsmith.export(lambda x: x.relu().nonzero(), (torch.eye(4),), provider="webgpu")
    assert program.provider_check.fallbacks["NonZero"] == 1


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "BartForConditionalGeneration"])
def test_decoding_a_padded_batch_on_openvino(tmp_path, name):
    saved(tmp_path, name, **(LLAMA if "Llama" in name else BART))
    exported = export_pretrained(tmp_path, tmp_path / "out", provider="openvino")
    assert exported.deliveries["fp32"].provider_check.outcome.ok


@pytest.mark.parametrize(
    ("precision", "code"), [(None, "provider-differs"), ("fp16", "drift-too-large")]
)
def test_a_wrong_provider_stops_the_export(tmp_path, monkeypatch, precision, code):
    right = OpenVinoSession.run
    monkeypatch.setattr(OpenVinoSession, "run", lambda *args: [x * 1.1 for x in right(*args)])
    model, example = torch.nn.Linear(64, 64), (torch.randn(2, 64),)
    with pytest.raises(OnnxsmithError, match=code):
        onnxsmith.export(
            model, example, tmp_path / "m.onnx", precision=precision, provider="openvino"
        )
    assert not list(tmp_path.iterdir())


def test_the_commands_take_a_provider(tmp_path):
    onnxsmith.export(torch.nn.Linear(4, 4), (torch.randn(2, 4),), file := str(tmp_path / "m.onnx"))
    for words, shown in [
        (["optimize", file, file], "with openvino"),
        (["compare", file, file], "verified"),
        (["bench", file, "--seconds=0"], "ms a call"),
    ]:
        assert shown in CliRunner().invoke(app, [*words, "--provider=openvino"]).stdout
        result = CliRunner().invoke(app, [*words, "--provider=tpu"])
        assert "provider must be one of" in f"{result.output}{result.exception}"


def test_a_provider_needs_verification():
    with pytest.raises(OnnxsmithError, match="verifying is off"):
        onnxsmith.export(torch.exp, (torch.ones(2),), provider="openvino", verify=False)


def test_the_web_has_no_float64():
    with pytest.raises(OnnxsmithError, match="web has no double"):
        onnxsmith.export(lambda x: x.double().exp().float(), (torch.ones(2),), target="web")
