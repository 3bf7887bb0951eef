"""Folders of sentence-transformers, against that library."""

import json

import pytest
import torch
import transformers
from hub_kit import LLAMA, TEXT, assert_same, run, save_tokenizer, saved
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer import modules as st
from sentence_transformers.sparse_encoder.modules import SpladePooling

from onnxsmith.diagnostics import HubError
from onnxsmith.hub import export_pretrained

BERT = TEXT | {"num_hidden_layers": 1, "type_vocab_size": 1}
DECODER = LLAMA | {"num_hidden_layers": 1}
T5 = {"vocab_size": 64, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 2}
TEXTS = ["the old boat . the old mill .", "yes no", "w20 w30 w40 mill"]
PAIRS = [("the boat", text) for text in TEXTS]
MODES = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")


def base(tmp_path, name="BertModel", side="right", **settings):
    folder = tmp_path / "base"
    saved(folder, name, **(settings or BERT))
    save_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        folder, pad_token="<pad>", padding_side=side
    )
    tokenizer.save_pretrained(folder)
    return str(folder)


def with_random_weights(*modules):
    for module in modules:
        for weight in module.parameters():
            weight.data.uniform_(-0.5, 1)
    return modules


def update(file, **settings):
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))


def outputs(library, folder, texts=TEXTS, prompt=None, **options):
    exported = export_pretrained(folder, out := f"{folder}-out", **options)
    features = dict(library.preprocess(texts, prompt=prompt))
    features["prompt_length"] = [features.get("prompt_length", 0)] * len(texts)
    return exported, run(f"{out}/model.onnx", features)


def assert_embeds_alike(folder, prompt=None, kind=SentenceTransformer, **options):
    library = kind(str(folder))
    exported, got = outputs(library, folder, prompt=prompt, **options)
    wanted = library.encode(TEXTS, prompt=prompt, convert_to_tensor=True).to_dense()
    assert exported.task == "sentence-embedding"
    assert_same(got["sentence_embedding"], wanted)
    return exported, got


def saved_embedder(tmp_path, *modules, source=None, **options):
    first = st.Transformer(source or base(tmp_path))
    SentenceTransformer(modules=[first, *modules], **options).save(
        str(tmp_path / "st"), create_model_card=False
    )
    return tmp_path / "st"


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling(tmp_path, side, include_prompt):
    folder = saved_embedder(
        tmp_path,
        st.Pooling(16, MODES[::-1], include_prompt=include_prompt),
        source=base(tmp_path, side=side),
        prompts={"query": "w50 w51 "},
        default_prompt_name="query",
    )
    exported, _ = assert_embeds_alike(folder, prompt="w50 w51 ")
    assert "text-preprocessing" in [x.code for x in exported.diagnostics]


def test_every_module_after_pooling(tmp_path):
    modules = with_random_weights(
        st.WeightedLayerPooling(16, num_hidden_layers=1, layer_start=0),
        st.Normalize(),  # there is no sentence yet
        st.Dense(16, 16, use_residual=True, module_input_name="token_embeddings"),
        st.Normalize("token_embeddings"),
        st.Pooling(16),
        st.Dropout(),
        st.Dense(16, 9, bias=False, activation_function=torch.nn.PReLU(), use_residual=True),
        st.LayerNorm(9),
        st.Normalize(module_output_name="aside"),
    )
    source = base(tmp_path, **BERT, output_hidden_states=True)
    folder = saved_embedder(tmp_path, *modules, source=source, truncate_dim=5)
    _, got = assert_embeds_alike(folder)
    wanted = SentenceTransformer(str(folder)).encode(TEXTS[0], output_value="token_embeddings")
    assert_same(got["token_embeddings"][0], wanted)


@pytest.mark.parametrize("flags", [(), ("weightedmean_tokens", "cls_token")])
def test_an_old_folder(tmp_path, flags):
    modules = st.Pooling(16), st.Dense(16 * (len(flags) or 1), 8), st.Normalize()
    folder = saved_embedder(tmp_path, *modules, source=base(tmp_path, side="left"))
    listed = json.loads((folder / "modules.json").read_text())
    for module in listed:
        module["type"] = "sentence_transformers.models." + module["type"].rpartition(".")[2]
    pooling = {"word_embedding_dimension": 16, "pooling_mode_mean_tokens": False}
    for name, settings in {
        "modules.json": listed,
        "sentence_bert_config.json": {"max_seq_length": 128, "do_lower_case": False},
        "1_Pooling/config.json": pooling | {f"pooling_mode_{flag}": True for flag in flags},
    }.items():
        (folder / name).write_text(json.dumps(settings))
    for name in ("config_sentence_transformers.json", "3_Normalize/config.json"):
        (folder / name).unlink()
    (folder / "2_Dense/model.safetensors").unlink()
    torch.save(modules[1].state_dict(), folder / "2_Dense/pytorch_model.bin")
    assert_embeds_alike(folder)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("LlamaForCausalLM", DECODER),
        ("LlamaForCausalLM", DECODER | {"is_causal": False}),
        ("T5ForConditionalGeneration", T5),
        ("T5EncoderModel", T5),
    ],
)
def test_a_plain_model_is_pooled_as_the_library_would(tmp_path, name, settings):
    assert_embeds_alike(base(tmp_path, name, **settings), task="sentence-embedding")


@pytest.mark.parametrize("options", [("max", "relu"), ("sum", "log1p_relu")])
def test_a_sparse_encoder(tmp_path, options):
    first = st.Transformer(base(tmp_path, "BertForMaskedLM"), transformer_task="fill-mask")
    library = SparseEncoder(modules=[first, SpladePooling(*options)])
    library.save(str(tmp_path / "st"), create_model_card=False)
    assert_embeds_alike(tmp_path / "st", kind=SparseEncoder)


def assert_scores_alike(folder, **options):
    library = CrossEncoder(str(folder))
    exported, got = outputs(library, folder, PAIRS, **options)
    assert exported.task == "text-ranking"
    assert_same(got["scores"], library.predict(PAIRS, convert_to_tensor=True))
    raw = library.predict(PAIRS, convert_to_tensor=True, activation_fn=torch.nn.Identity())
    assert_same(got["logits"], raw.reshape(len(PAIRS), -1))


@pytest.mark.parametrize(
    ("name", "settings", "activation"),
    [
        ("BertForSequenceClassification", BERT | {"num_labels": 1}, None),
        ("BertForSequenceClassification", BERT | {"num_labels": 3}, None),
        ("BertForSequenceClassification", BERT | {"num_labels": 1}, torch.nn.Tanh()),
        ("LlamaForCausalLM", DECODER, None),
    ],
)
def test_a_reranker(tmp_path, name, settings, activation):
    library = CrossEncoder(base(tmp_path, name, **settings), activation_fn=activation)
    library.save(str(tmp_path / "st"), create_model_card=False)
    assert_scores_alike(tmp_path / "st")


def test_a_reranker_whose_head_is_modules(tmp_path):
    head = st.Dense(16, 1, activation_function=None, module_output_name="scores")
    library = CrossEncoder(modules=[st.Transformer(base(tmp_path)), st.Pooling(16, "cls"), head])
    library.save(str(tmp_path / "st"), create_model_card=False)
    assert_scores_alike(tmp_path / "st")


def test_an_old_reranker(tmp_path):
    old = {"num_labels": 1, "sbert_ce_default_activation_function": "torch.nn.Tanh"}
    folder = base(tmp_path, "BertForSequenceClassification", **BERT, **old)
    assert_scores_alike(folder, task="text-ranking")


@pytest.mark.parametrize(
    ("file", "settings", "name"),
    [
        ("config_sentence_transformers.json", {"model_type": "MultiVectorEncoder"}, "MultiVector"),
        ("config_sentence_transformers.json", {"max_active_dims": 4}, "max_active_dims"),
        ("config_sentence_transformers.json", {"model_type": "CrossEncoder"}, "no scores"),
        ("sentence_bert_config.json", {"transformer_task": "retrieval"}, "retrieval"),
        ("sentence_bert_config.json", {"config_args": {"is_decoder": True}}, "config_args"),
        ("sentence_bert_config.json", {"modality_config": {"image": {}}}, "image"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"scale": 2}, "scale"),
        ("2_Dense/config.json", {"activation_function": "own.Tanh"}, "own.Tanh"),
        ("2_Dense/config.json", {"module_input_name": "other"}, "no other"),
    ],
)
def test_other_settings_are_refused_by_name(tmp_path, file, settings, name):
    folder = saved_embedder(tmp_path, st.Pooling(16), st.Dense(16, 4))
    update(folder / file, **settings)
    with pytest.raises(HubError, match=f"model-unsupported.*{name}"):
        export_pretrained(folder, tmp_path / "out")


def test_other_modules_are_refused_by_name(tmp_path):
    folder = saved_embedder(tmp_path, st.LSTM(16, 8), st.Pooling(16))
    with pytest.raises(HubError, match="LSTM cannot be exported"):
        export_pretrained(folder, tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    static = SentenceTransformer(modules=[st.StaticEmbedding(tokenizer, embedding_dim=4)])
    static.save(str(tmp_path / "static"), create_model_card=False)
    with pytest.raises(HubError, match="StaticEmbedding cannot be exported"):
        export_pretrained(tmp_path / "static", tmp_path / "out")
