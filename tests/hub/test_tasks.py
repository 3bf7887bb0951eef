import pytest
import torch
import transformers
from hub_kit import CORE, TEXT, assert_same, padded_batch, run, saved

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
    "ASTForAudioClassification": (
        "audio-classification",
        CORE | {"num_hidden_layers": 1, "num_mel_bins": 16, "max_length": 36},
        {"input_values": torch.randn(3, 36, 16)},
    ),
    "Wav2Vec2BertForCTC": (
        "ctc",
        BERT | {"feature_projection_input_dim": 6, "conv_depthwise_kernel_size": 3},
        {
            "input_features": torch.randn(3, 7, 6),
            "attention_mask": padded_batch(False)["attention_mask"],
        },
    ),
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


def test_a_class_that_can_also_generate_fills_masks(tmp_path):
    settings = {"vocab_size": 64, "emb_dim": 16, "n_layers": 1, "n_heads": 2}
    model, inputs = saved(tmp_path, "XLMWithLMHeadModel", **settings), padded_batch(False)
    export_pretrained(tmp_path, tmp_path / "out", task="fill-mask")
    assert_same(run(tmp_path / "out/model.onnx", inputs), {"logits": model(**inputs).logits})


def test_a_task_for_text_leaves_out_the_pictures_that_need_placeholders(tmp_path):
    text = BERT | {"cls_token_id": 1, "sep_token_id": 2}
    settings = {"text_config": text, "vision_config": VIT, "pixel_shuffle_factor": 2}
    model, inputs = saved(tmp_path, "ModernVBertForMaskedLM", **settings), padded_batch(False)
    exported = export_pretrained(tmp_path, tmp_path / "out")
    assert any("takes no pixel_values" in x.message for x in exported.diagnostics)
    assert_same(run(tmp_path / "out/model.onnx", inputs), {"logits": model(**inputs).logits})


def test_of_several_classes_for_a_task_the_saved_one_is_taken(tmp_path):
    model = saved(tmp_path, "DeiTForImageClassificationWithTeacher", **VIT)
    export_pretrained(tmp_path, tmp_path / "out", task="image-classification")
    assert_same(run(tmp_path / "out/model.onnx", PICTURES)["logits"], model(**PICTURES).logits)
