import json

import pytest
import torch
import transformers
from hub_kit import CORE, TEXT, assert_same, padded_batch, run, save_tokenizer, saved
from safetensors.torch import save_file

from onnxsmith.diagnostics import HubError
from onnxsmith.hub import export_pretrained

BERT = TEXT | {"num_hidden_layers": 1, "type_vocab_size": 1}
VIT = CORE | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
WAVES = BERT | {"conv_dim": (4, 4), "conv_stride": (20, 16), "conv_kernel": (20, 16)}
WAVES |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
RESNET = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1]}
PICTURES = {"pixel_values": torch.randn(5, 3, 16, 16)}
CASES = {
    "BertModel": ("feature-extraction", BERT, padded_batch(False)),
    "BertForMaskedLM": ("fill-mask", BERT, padded_batch(False)),
    "BertForQuestionAnswering": ("question-answering", BERT, padded_batch(False)),
    "BertForMultipleChoice": (
        "multiple-choice",
        BERT,
        {name: x[None] for name, x in padded_batch(False).items()},
    ),
    "ViTForImageClassification": ("image-classification", VIT, PICTURES),
    "ResNetModel": ("feature-extraction", RESNET, {"pixel_values": torch.randn(1, 3, 21, 40)}),
    "Wav2Vec2ForCTC": ("ctc", WAVES, {"input_values": torch.randn(3, 2345)}),
    "CLIPModel": (
        "zero-shot-image-classification",
        {"text_config": BERT, "vision_config": VIT, "projection_dim": 4},
        padded_batch(False) | PICTURES,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_the_task_inputs_and_axes_are_worked_out(tmp_path, name):
    task, settings, inputs = CASES[name]
    model = saved(tmp_path / "in", name, **settings)
    assert export_pretrained(tmp_path / "in", tmp_path / "out").task == task
    wanted = {key: x for key, x in model(**inputs).items() if torch.is_tensor(x)}
    assert_same(run(tmp_path / "out/model.onnx", inputs), wanted)


@pytest.mark.parametrize(
    ("resizes", "shape"),
    [(True, "[batch_size, 3, 24, 24]"), (False, "[batch_size, 3, height, width]")],
)
def test_the_processor_decides_which_axes_are_dynamic(tmp_path, resizes, shape):
    saved(tmp_path, "ResNetModel", **RESNET)
    processor = transformers.ViTImageProcessorPil(
        do_resize=resizes, size={"height": 24, "width": 24}
    )
    processor.save_pretrained(tmp_path)
    (program,) = export_pretrained(tmp_path, tmp_path / "out").programs.values()
    assert str(program.model.graph.inputs[0].type) == f"f32{shape}"
    assert (tmp_path / "out/preprocessor_config.json").is_file()


def test_a_head_that_the_checkpoint_lacks_is_refused(tmp_path):
    saved(tmp_path, "BertModel", **BERT)
    with pytest.raises(HubError, match=r"untrained-weights.*classifier"):
        export_pretrained(tmp_path, tmp_path / "out", task="text-classification")


def test_a_side_output_without_weights_is_left_out(tmp_path):
    saved(tmp_path, "BertForMaskedLM", **BERT)
    exported = export_pretrained(tmp_path, tmp_path / "out", task="feature-extraction")
    assert list(run(tmp_path / "out/model.onnx", padded_batch(False))) == ["last_hidden_state"]
    assert [d.code for d in exported.diagnostics] == ["untrained-weights"]


def save_steps(folder, **steps):
    listed = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for kind, settings in steps.items():
        listed.append({"path": kind, "type": f"sentence_transformers.models.{kind}"})
        (folder / kind).mkdir()
        (folder / kind / "config.json").write_text(json.dumps(settings))
    (folder / "modules.json").write_text(json.dumps(listed))


@pytest.mark.parametrize("left", [False, True])
def test_sentence_embeddings(tmp_path, left):
    model, inputs = saved(tmp_path, "BertModel", **BERT), padded_batch(left)
    save_tokenizer(tmp_path)
    modes = "cls_token max_tokens mean_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
    pooling = {f"pooling_mode_{mode}": True for mode in modes.split()}
    dense = {"in_features": 96, "out_features": 5, "activation_function": "torch.nn.Tanh"}
    save_steps(tmp_path, Pooling=pooling, Dense=dense, Normalize={})
    layer = torch.nn.Linear(96, 5)
    save_file(layer.state_dict(prefix="linear."), tmp_path / "Dense/model.safetensors")
    assert export_pretrained(tmp_path, tmp_path / "out").task == "sentence-embedding"
    got = run(tmp_path / "out/model.onnx", inputs)["sentence_embedding"]
    for row, states, mask in zip(got, model(**inputs)[0], inputs["attention_mask"].bool()):
        x, ranks = states[mask], torch.arange(1.0, 8)[mask]
        pooled = x[0], x.amax(0), x.mean(0), x.sum(0) / len(x) ** 0.5, ranks @ x / sum(ranks), x[-1]
        wanted = layer(torch.cat(pooled)).tanh()
        assert_same(row, wanted / wanted.norm())


def test_an_unknown_step_is_never_skipped(tmp_path):
    saved(tmp_path, "BertModel", **BERT)
    save_steps(tmp_path, LSTM={})
    with pytest.raises(HubError, match="LSTM cannot be exported"):
        export_pretrained(tmp_path, tmp_path / "out")
