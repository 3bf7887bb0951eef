"""Decoders whose cache is more, or less, than all keys and values."""

import numpy as np
import onnxruntime
import pytest
import torch
from hub_kit import LLAMA, TEXT, TOKENS, assert_same, padded_batch, saved
from transformers import DynamicCache

from onnxsmith.diagnostics import OnnxsmithWarning, VerificationError
from onnxsmith.hub import export_pretrained, generate
from onnxsmith.hub.generation.decoding import Decoding
from onnxsmith.hub.transformers.decoding.cache_layouts import (
    Prompt,
    UnusableCacheError,
    learn_layout,
    outline_of,
)
from onnxsmith.verifier.decoding import positions

ONE_LAYER = {"num_hidden_layers": 1}
EXPERTS = {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
INDEXER = {"index_n_heads": 2, "index_head_dim": 8, "q_lora_rank": 8}
LATENT = {"kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
COMPRESSED = {"layer_types": ["heavily_compressed_attention"], "sliding_window": 4, "hc_mult": 2}
COMPRESSED |= {"compress_rates": {"heavily_compressed_attention": 8}, "hc_sinkhorn_iters": 1}
COMPRESSED |= {"o_groups": 1, "o_lora_rank": 8, "head_dim": 16, "mlp_layer_types": ["moe"]}
LIGHTNING = {"layer_types": ["full_attention", "linear_attention"], "num_local_experts": 2}
LINEAR_FIRST = {"layer_types": ["linear_attention", "full_attention"]}
GRIFFIN = {"block_types": ["recurrent", "attention"], "lru_width": 16}
MAMBA = TOKENS | ONE_LAYER | {"hidden_size": 8, "state_size": 4}
CHUNKS = {"attention_chunk_size": 4, "intermediate_size_mlp": 8, "moe_layers": []}
# Each with a tensor that its graph must take.
KINDS = {
    "DeepseekV32ForCausalLM": (
        TEXT | ONE_LAYER | INDEXER | LATENT | {"num_key_value_heads": 2},
        "0.compressed_states.indexer",
    ),
    "DeepseekV4ForCausalLM": (
        LLAMA | ONE_LAYER | EXPERTS | INDEXER | COMPRESSED,
        "0.compression_tails.compressor",
    ),
    "MiniMaxForCausalLM": (LLAMA | LIGHTNING, "linear_cache.1"),
    "MambaForCausalLM": (MAMBA, "0.recurrent_state"),
    "Llama4ForCausalLM": (LLAMA | CHUNKS, "1.key"),
}


def assert_decodes(model, folder, ends=(7, 8, 9, 14, 15, 20)):
    """Steps of one token and of several, against one run on the whole text."""
    ids = torch.randint(4, 64, (2, ends[-1]), generator=torch.Generator().manual_seed(2))
    mask = torch.ones_like(ids)
    mask[1, :3] = 0
    places = torch.from_numpy(positions(mask.numpy()))
    wanted = model(ids, attention_mask=mask, position_ids=places, use_cache=False).logits
    decoding = Decoding(folder, {"input_ids": ids.numpy()})
    assert not decoding.is_stepwise
    for start, end in zip((0, *ends), ends):
        got = decoding.step(ids[:, start:end].numpy(), mask[:, start:end].numpy())
        assert_same(torch.from_numpy(got), wanted[:, end - 1])


def inputs_of(exported):
    return {x.name: x for x in exported.programs["model.onnx"].model.graph.inputs}


@pytest.mark.parametrize("name", KINDS)
def test_a_cache_is_learnt_from_the_model(tmp_path, name):
    settings, tensor = KINDS[name]
    model = saved(tmp_path / "in", name, **settings)
    exported = export_pretrained(tmp_path / "in", tmp_path / "out", verify=False)
    assert f"past_key_values.{tensor}" in inputs_of(exported)
    assert_decodes(model, exported.folder)


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windowed")
    return folder, saved(folder, "MistralForCausalLM", **LLAMA, sliding_window=4)


def step(folder, new, past, windowed):
    feeds = {name: np.ones((1, new), np.int64) for name in ("input_ids", "position_ids")}
    feeds["attention_mask"] = np.ones((1, past + new), np.int64)
    for layer, length in enumerate((past, windowed)):
        for kind in ("key", "value"):
            feeds[f"past_key_values.{layer}.{kind}"] = np.zeros((1, 1, length, 8), np.float32)
    presents = onnxruntime.InferenceSession(folder / "model.onnx").run(None, feeds)[1:]
    return [x.shape[2] for x in presents]


@pytest.mark.parametrize("stream", [False, True])
def test_a_window_keeps_only_its_positions_after_the_first_layer(windowed, tmp_path, stream):
    source, model = windowed
    export_pretrained(source, tmp_path, stream=stream)
    assert_decodes(model, tmp_path, ends=(4, 5, 6, 12, 13))
    assert step(tmp_path, 2, 0, 0) == [2, 2, 2, 2]
    assert step(tmp_path, 9, 0, 0) == [9, 9, 3, 3]
    assert step(tmp_path, 1, 9, 3) == step(tmp_path, 1, 9, 9) == [10, 10, 3, 3]
    for past, held in (9, 2), (2, 3):
        with pytest.raises(Exception, match="input check"):
            step(tmp_path, 1, past, held)


def test_for_genai_a_window_keeps_every_position(windowed, tmp_path):
    source, model = windowed
    export_pretrained(source, tmp_path, target="onnxruntime", verify=False)
    assert (tmp_path / "genai_config.json").is_file()
    assert step(tmp_path, 1, 9, 9) == [10, 10, 10, 10]
    assert_decodes(model, tmp_path)


@pytest.mark.parametrize(
    ("name", "settings", "reason"),
    [
        ("RecurrentGemmaForCausalLM", TEXT | GRIFFIN, "keeps state outside its cache"),
        # It sizes its mask by the first layer, which then has no keys.
        ("MiniMaxForCausalLM", LLAMA | LIGHTNING | LINEAR_FIRST, "fails after a cache"),
    ],
)
def test_a_cache_that_does_not_work_gives_a_graph_without_one(tmp_path, name, settings, reason):
    model = saved(tmp_path / "in", name, **settings)
    with pytest.warns(OnnxsmithWarning, match=reason):
        exported = export_pretrained(tmp_path / "in", tmp_path / "out")
    assert not any("past" in name for name in inputs_of(exported))
    assert_decodes(model, exported.folder)


def test_where_generate_differs_from_the_whole_text_the_graph_follows_generate(tmp_path):
    """Without `is_decoder`, each token sees the later ones too."""
    model = saved(tmp_path / "in", "BertLMHeadModel", **TEXT | ONE_LAYER | {"is_decoder": False})
    with pytest.warns(OnnxsmithWarning, match="differs from its own run on the whole text"):
        exported = export_pretrained(tmp_path / "in", tmp_path / "out")
    assert "against generate" in exported.decoding.trials[0].label
    inputs = padded_batch(True)
    wanted = model.generate(**inputs, max_new_tokens=4, do_sample=False)
    np.testing.assert_array_equal(generate(exported.folder, inputs, 4), wanted[:, 7:])


def test_a_graph_without_a_cache_tells_of_a_cached_generate_that_differs(tmp_path):
    """With a state, RWKV mixes the rows of a batch."""
    model = saved(tmp_path / "in", "RwkvForCausalLM", **TOKENS, hidden_size=8, num_hidden_layers=2)
    with pytest.warns(OnnxsmithWarning, match=r"the graph follows generate\(use_cache=False\)"):
        exported = export_pretrained(tmp_path / "in", tmp_path / "out")
    assert_decodes(model, exported.folder)


def test_a_graph_that_follows_neither_is_refused(tmp_path):
    """XLNet's `generate` appends a token to the text, and reads the logits there."""
    sizes = {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 8}
    saved(tmp_path / "in", "XLNetLMHeadModel", **TOKENS, **sizes)
    with pytest.warns(OnnxsmithWarning), pytest.raises(VerificationError, match="against generate"):
        export_pretrained(tmp_path / "in", tmp_path / "out")


def layout_of(attributes_after):
    def outline_after(prompt):
        cache = DynamicCache()
        vars(cache).update(attributes_after(*prompt))
        return outline_of(cache)

    return learn_layout(outline_after, Prompt(2, 5), 1000)


def test_axes_and_counters_are_told_apart_by_how_they_grow():
    layout = layout_of(
        lambda rows, length: {
            "each": torch.zeros(rows, 2, length, 5),
            "groups": {"slow": torch.zeros(rows, -(-length // 128), 2)},
            "summary": [torch.zeros(rows, 1, 5)],
            "seen": length,
        }
    )
    assert layout.axes == {
        "each": {0: "batch_size", 2: "past_sequence_length"},
        "groups.slow": {0: "batch_size", 1: "past_compressed_length_1"},
        "summary.0": {0: "batch_size"},
    }
    tensors = dict.fromkeys(layout.axes, torch.zeros(4, 2, 9, 5))
    assert layout.cache_of(tensors).seen == 9


@pytest.mark.parametrize(
    ("attributes_after", "reason"),
    [
        (lambda rows, length: {"x": torch.zeros(rows, length + 32)}, "does not start empty"),
        (lambda rows, length: {"x": torch.zeros(length, rows)}, "has no row for each text"),
        (lambda rows, length: {"x": torch.zeros(rows), "n": length // 2}, "is no tensor"),
        (lambda rows, length: {}, "returns no cache"),
    ],
)
def test_a_cache_that_a_graph_cannot_carry(attributes_after, reason):
    with pytest.raises(UnusableCacheError, match=reason):
        layout_of(attributes_after)
