"""The options `skip_padding` and `outputs`, from Python and from the commands."""

import numpy as np
import pytest
import torch
from padding_kit import (
    MASKS,
    ODD_MASKS,
    Encoder,
    assert_matches,
    call,
    default_session,
    export,
    filled,
    mean,
    rows_in_layers,
)
from typer.testing import CliRunner
from webgpu_kit import webgpu_session

import onnxsmith
from onnxsmith import OnnxsmithError, OnnxsmithWarning, VerificationError, ir
from onnxsmith.cli import app
from onnxsmith.optimizer.dead_work import sequences, zeros

TOKENS = Encoder(pooling=lambda x, mask: x)
BOTH = Encoder(pooling=lambda x, mask: {"tokens": x, "mean": mean(x, mask), "first": x[:, 0]})


def zeroed(module, padding=0):
    return lambda ids, mask: module(ids, mask).masked_fill((mask == padding)[..., None], 0)


@pytest.mark.parametrize("target", ["onnx", "onnxruntime"])
def test_padding_gives_zeros(target):
    program = export(TOKENS, target=target, skip_padding=True, verify=True)
    assert program.verification.compared and not program.verification.mismatch
    assert str(program.dead_work).splitlines() == [
        "skipped: padding in 6 matrix products",
        "zeros where mask is 0: output",
    ]
    assert max(rows_in_layers(program.model, ODD_MASKS[:2])) == 10
    assert_matches(program.model, zeroed(TOKENS))


def test_a_mask_that_marks_padding_with_1():
    module = Encoder(lambda scores, mask: filled(scores, 1 - mask), lambda x, mask: x)
    assert_matches(export(module, skip_padding=True).model, zeroed(module, 1))


def test_zeros_come_even_where_padding_is_computed():
    module = Encoder(pooling=lambda x, mask: x, between=lambda x, mask: x.cumsum(1))
    with pytest.warns(OnnxsmithWarning, match="still computed.*CumSum"):
        program = export(module, skip_padding=True, verify=True)
    assert_matches(program.model, zeroed(module), MASKS[:4])


def test_verification_looks_for_the_zeros(monkeypatch, tmp_path):
    monkeypatch.setattr(zeros.Padding, "zero_outputs", lambda self, model: None)
    with pytest.warns(OnnxsmithWarning), pytest.raises(VerificationError):
        export(TOKENS, skip_padding=True, verify=True, artifacts_dir=tmp_path)


@pytest.mark.parametrize("optimize", [True, False])
def test_outputs_are_kept_in_the_given_order(optimize):
    target = "onnxruntime" if optimize else "onnx"
    program = export(BOTH, outputs=["first", "mean"], target=target, optimize=optimize, verify=True)
    assert [value.name for value in program.model.graph.outputs] == ["first", "mean"]
    assert program.verification.compared and program.dead_work.packed == 6 * optimize
    expected = BOTH(**call(ODD_MASKS))
    torch.testing.assert_close(program(**call(ODD_MASKS)), (expected["first"], expected["mean"]))


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (BOTH, {"outputs": ["mea"]}, "no output 'mea'(?s:.*)'tokens', 'mean', 'first'"),
        (BOTH, {"outputs": []}, "at least one"),
        (BOTH, {"outputs": ["mean", "mean"]}, "each once"),
        (BOTH, {"outputs": "mean"}, "must be a list"),
        (TOKENS, {"skip_padding": True, "target": "onnx", "optimize": False}, "the optimizer"),
        (Encoder(lambda scores, mask: scores), {"skip_padding": True}, "no input was found"),
    ],
)
def test_refusals(module, options, message):
    with pytest.raises(OnnxsmithError, match=message):
        export(module, **options)


@pytest.mark.parametrize("when", ["export", "optimize"])
def test_a_dropped_output_hands_on_its_guards(when):
    def model(x):
        if x.sum() > 100:
            raise ValueError("too large")
        return {"first": x * 2, "second": x + 1}

    if when == "export":
        result = onnxsmith.export(model, (torch.ones(2),), outputs=["second"]).model
    else:
        whole = onnxsmith.export(model, (torch.ones(2),)).model
        result = onnxsmith.optimize(whole, outputs=["second"])
    session = default_session(result)
    np.testing.assert_array_equal(session.run(None, {"x": np.float32([1, 2])}), [[2, 3]])
    with pytest.raises(Exception, match="input check"):
        session.run(None, {"x": np.float32([100, 2])})


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        ("", "padding is computed: the output 'tokens' has a value for each token"),
        ("--outputs mean,first", "skipped: padding in 6 matrix products"),
        ("--outputs first", "and rows that no output reads in 2 matrix products"),
        ("--skip-padding", "zeros where mask is 0: tokens"),
    ],
)
def test_the_command(arguments, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export(BOTH, target="onnx").save("in.onnx")
    command = f"optimize in.onnx out.onnx --target onnxruntime {arguments}"
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert line in result.output and "not verified" not in result.output


def test_on_webgpu(monkeypatch):
    monkeypatch.setattr(sequences, "_TURN_COST", 0)
    model = export(module := Encoder()).model
    session = webgpu_session(ir.to_proto(model).SerializeToString())
    for mask in MASKS[:3]:
        (result,) = session.run(None, {name: x.numpy() for name, x in call(mask).items()})
        np.testing.assert_allclose(result, module(**call(mask)).detach(), atol=1e-3)


def test_a_file_of_an_old_opset():
    model = export(TOKENS, target="onnx", opset_version=13).model
    onnxsmith.optimize(model, opset_version=11)
    with pytest.raises(OnnxsmithError, match="needs opset 13"):
        onnxsmith.optimize(model, skip_padding=True, opset_version=11)
    onnxsmith.optimize(model, skip_padding=True)
    assert max(rows_in_layers(model, ODD_MASKS[:2])) == 10
    assert_matches(model, zeroed(TOKENS), MASKS[:8])


def test_modules_as_functions():
    model = export(module := Encoder(), export_modules_as_functions=True).model
    assert model.functions
    assert_matches(model, module, MASKS[:8])
