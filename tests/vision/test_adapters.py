"""Adapters that peft saved, against what peft computes with them unmerged."""

import json
import tracemalloc

import peft
import pytest
import torch
import transformers
from hub_kit import BART, LLAMA, TEXT, assert_same, padded_batch, run, save_tokenizer, saved
from mock_hub import as_the_hub
from safetensors.torch import load_file, save_file

from onnxsmith.diagnostics import HubError
from onnxsmith.hub import export_pretrained, generate, shards
from onnxsmith.hub.adapters.bases import with_base
from onnxsmith.hub.fetching import fetch
from onnxsmith.hub.front_end import Request
from onnxsmith.hub.streaming import Streamed
from onnxsmith.hub.transformers.checkpoints import loading

TIED = "LlamaForCausalLM", LLAMA | {"tie_word_embeddings": True}
GEMMA = "Gemma2ForCausalLM", LLAMA  # its embedding scales what it looks up
GPT2 = "GPT2LMHeadModel", {"n_embd": 16, "n_layer": 1, "n_head": 2, "vocab_size": 64}
BERT = "BertForMaskedLM", TEXT
CAUSAL = {"task_type": "CAUSAL_LM"}
ALL = CAUSAL | {"target_modules": "all-linear"}
TABLES = CAUSAL | {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}
PATTERNS = {"rank_pattern": {"v_proj": 2, "layers.1.mlp.up_proj": 6}}
PATTERNS["alpha_pattern"] = {"proj": 1, r"^model\.layers\.0\..*[qk]_proj": 3, "q_proj": 20}
CASES = {
    "patterns": (TIED, ALL | PATTERNS),
    "rslora": (TIED, ALL | PATTERNS | {"use_rslora": True}),
    "dora": (TIED, ALL | {"use_dora": True}),
    "tables": (TIED, TABLES),
    "scaled table": (GEMMA, TABLES),
    "tables with dora": (GEMMA, TABLES | {"use_dora": True}),
    "tied update": (TIED, TABLES | {"ensure_weight_tying": True}),
    "copied table": (TIED, ALL | {"modules_to_save": ["embed_tokens", "norm"]}),
    "tied copy": (TIED, ALL | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
    "fan_in_fan_out": (GPT2, ALL | {"fan_in_fan_out": True, "bias": "all"}),
    "transposed dora": (GPT2, ALL | {"use_dora": True, "bias": "lora_only"}),
    "lora_bias": (BERT, {"lora_bias": True}),
    "new bias": (TIED, ALL | {"lora_bias": True}),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")


def trained(model, folder, **settings):
    """The model with an adapter that changes it, which is saved in `folder`."""
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()


def base_of(tmp_path, kind, dtype=torch.float32):
    return saved(tmp_path / "base", kind[0], dtype, **kind[1])


def merged(folder, stream=None):
    with (
        with_base(fetch(folder, None, None, False), False) as (base, adapter),
        shards.opened(base.model, stream) as weights,
    ):
        return loading.load(base.model, Request(adapter=adapter), weights).model


def edit_config(folder, **settings):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_the_merged_model_is_pefts(tmp_path, case):
    kind, settings = CASES[case]
    model = trained(base_of(tmp_path, kind, torch.bfloat16), tmp_path / "adapter", **settings)
    inputs = padded_batch(False)
    for stream in (False, True):
        ours = merged(tmp_path / "adapter", stream)
        assert all(isinstance(weight, Streamed) == stream for weight in ours.parameters())
        assert_same(ours(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("stream", [False, True])
def test_an_adapter_on_a_hub_with_more_words_and_its_own_tokenizer(tmp_path, monkeypatch, stream):
    model = base_of(tmp_path, TIED)
    tokenizer = save_tokenizer(tmp_path / "base")
    tokenizer.add_tokens(["harbour", "lights"])
    tokenizer.save_pretrained(tmp_path / "adapter")
    model.resize_token_embeddings(66)
    model = trained(model, tmp_path / "adapter", **ALL)
    edit_config(tmp_path / "adapter", base_model_name_or_path="owner/base")
    with as_the_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.repositories |= {f"owner/{name}": tmp_path / name for name in ("base", "adapter")}
        assert export_pretrained("owner/adapter", tmp_path / "out", stream=stream).decoding
    inputs = tokenizer("the harbour lights", return_tensors="pt", return_token_type_ids=False)
    wanted = model.generate(**inputs, do_sample=False, max_new_tokens=8)[0, 3:]
    got = generate(tmp_path / "out", "the harbour lights", 8)
    assert got == tokenizer.decode(wanted, skip_special_tokens=True)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").vocab_size == 66


def test_a_new_head_with_its_labels(tmp_path):
    base_of(tmp_path, ("BertModel", TEXT | {"type_vocab_size": 1}))
    before = (tmp_path / "base/config.json").read_bytes()
    labels = {0: "low", 1: "middle", 2: "high"}
    kind = transformers.BertForSequenceClassification
    model = kind.from_pretrained(tmp_path / "base", id2label=labels)
    model.config.save_pretrained(tmp_path / "adapter")
    model = trained(model, tmp_path / "adapter", task_type="SEQ_CLS")
    assert export_pretrained(tmp_path / "adapter", tmp_path / "out").task == "text-classification"
    inputs = padded_batch(False)
    assert_same(run(tmp_path / "out/model.onnx", inputs)["logits"], model(**inputs).logits)
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").id2label == labels
    assert (tmp_path / "base/config.json").read_bytes() == before


def test_a_head_that_needs_weights_which_nobody_saved(tmp_path):
    base_of(tmp_path, BERT)  # it has no pooler
    model = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base")
    trained(model, tmp_path / "adapter", task_type="SEQ_CLS")
    with pytest.raises(HubError, match=r"lacks weights .*pooler"):
        export_pretrained(tmp_path / "adapter", tmp_path / "out")


def test_an_adapter_beside_its_base_and_without_its_head(tmp_path):
    model = trained(base_of(tmp_path, TIED), tmp_path / "base", **ALL)
    edit_config(tmp_path / "base", base_model_name_or_path="gone")
    export_pretrained(tmp_path / "base", tmp_path / "out", task="feature-extraction")
    inputs = padded_batch(False)
    got = run(tmp_path / "out/model.onnx", inputs)["last_hidden_state"]
    assert_same(got, model.get_base_model().model(**inputs).last_hidden_state)


def test_an_embedder_keeps_its_bases_pooling(tmp_path):
    model = base_of(tmp_path, ("BertModel", TEXT | {"type_vocab_size": 1}))
    kinds = {"": "Transformer", "1_Pooling": "Pooling"}
    modules = [{"path": x, "type": f"sentence_transformers.models.{y}"} for x, y in kinds.items()]
    (tmp_path / "base/modules.json").write_text(json.dumps(modules))
    (tmp_path / "base/1_Pooling").mkdir()
    pooling = {"embedding_dimension": 16, "pooling_mode": "cls"}
    (tmp_path / "base/1_Pooling/config.json").write_text(json.dumps(pooling))
    model = trained(model, tmp_path / "adapter", task_type="FEATURE_EXTRACTION")
    export_pretrained(tmp_path / "adapter", tmp_path / "out")
    inputs = padded_batch(False)
    got = run(tmp_path / "out/model.onnx", inputs)["sentence_embedding"]
    assert_same(got, model(**inputs).last_hidden_state[:, 0])


@torch.no_grad()
def test_an_encoder_decoder_in_the_old_format(tmp_path):
    model = base_of(tmp_path, ("BartForConditionalGeneration", BART))
    settings = {"task_type": "SEQ_2_SEQ_LM", "target_modules": ["embed_tokens", "v_proj"]}
    model = trained(model, tmp_path / "adapter", **settings)
    model.save_pretrained(tmp_path / "old", safe_serialization=False)
    inputs = padded_batch(False)
    assert_same(merged(tmp_path / "old")(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("use_dora", [False, True])
@torch.no_grad()
def test_convolutions_and_batch_statistics(tmp_path, use_dora):
    sizes = {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"}
    model = base_of(tmp_path, ("ResNetForImageClassification", sizes))
    settings = {"target_modules": ["convolution"], "modules_to_save": ["normalization"]}
    model, pixels = trained(model, tmp_path, use_dora=use_dora, **settings), torch.randn(2, 3, 9, 9)
    model.train()(pixels)
    model.eval().save_pretrained(tmp_path)
    assert_same(merged(tmp_path, stream=True)(pixels).logits, model(pixels).logits)


def test_streaming_holds_no_merged_weights(tmp_path):
    sizes = LLAMA | {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8}
    model = trained(base_of(tmp_path, ("LlamaModel", sizes)), tmp_path, target_modules="all-linear")
    merged(tmp_path, stream=True)  # for its imports
    tracemalloc.start()
    merged(tmp_path, stream=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < sum(weight.nbytes for weight in model.parameters()) / 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "peft_type is PREFIX_TUNING"),
        ({"init_lora_weights": "pissa"}, "changed the base's weights"),
        ({"alora_invocation_tokens": [5]}, "uses alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "uses layer_replication"),
        ({"a_later_idea": 1}, "uses a_later_idea"),
        ({"use_dora": True}, "do not suit its config"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/no/such/folder"}, "base cannot be had"),
    ],
)
def test_settings_that_are_refused(tmp_path, settings, message):
    trained(base_of(tmp_path, TIED), tmp_path / "adapter", **ALL)
    edit_config(tmp_path / "adapter", **settings)
    with pytest.raises(HubError, match=message):
        export_pretrained(tmp_path / "adapter", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {}, "holds no LoRA weights"),
        (lambda weights: dict(list(weights.items())[1:]), "do not suit its config"),
        (lambda weights: {k.replace(".1.", ".2."): x for k, x in weights.items()}, "has no model"),
        (lambda weights: {k: x.repeat(2, 2) for k, x in weights.items()}, "do not fit"),
    ],
)
def test_weights_that_do_not_fit(tmp_path, change, message):
    trained(base_of(tmp_path, TIED), tmp_path / "adapter", **ALL)
    file = tmp_path / "adapter/adapter_model.safetensors"
    save_file(change(load_file(file)), file)
    with pytest.raises(HubError, match=message):
        export_pretrained(tmp_path / "adapter", tmp_path / "out")


def test_a_head_is_not_dropped_unasked(tmp_path):
    base_of(tmp_path, ("BertModel", TEXT))
    model = transformers.BertForSequenceClassification.from_pretrained(tmp_path / "base")
    trained(model, tmp_path / "adapter", task_type="SEQ_CLS")
    edit_config(tmp_path / "adapter", task_type=None)
    with pytest.raises(HubError, match="BertModel has no classifier"):
        export_pretrained(tmp_path / "adapter", tmp_path / "out")


@pytest.mark.parametrize("lost", ["adapter_model.safetensors", "adapter_config.json"])
def test_half_an_adapter_does_not_give_the_bare_base(tmp_path, lost):
    trained(base_of(tmp_path, TIED), tmp_path / "base", **ALL)
    (tmp_path / "base" / lost).unlink()
    with pytest.raises(HubError, match=lost):
        export_pretrained(tmp_path / "base", tmp_path / "out")
