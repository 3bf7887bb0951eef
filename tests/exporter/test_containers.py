"""The caches of transformers, as inputs and outputs."""

import copy

import pytest
import torch
import transformers
from hub_kit import LLAMA, assert_same, run, saved
from transformers.cache_utils import DynamicCache, LinearAttentionLayer

import onnxsmith
from onnxsmith.exporter.inputs import containers


def test_a_cache_is_an_input_and_an_output():
    config = transformers.LlamaConfig(
        vocab_size=32,
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config).eval()
    with torch.no_grad():
        cache = model(torch.tensor([[1, 2, 3]])).past_key_values
    call = {"input_ids": torch.tensor([[4]]), "past_key_values": cache}
    program = onnxsmith.export(model, kwargs=call)
    graph = program.model.graph
    assert [x.name for x in graph.inputs[1:]] == [
        "past_key_values.0.key",
        "past_key_values.0.value",
    ]
    assert [x.name for x in graph.outputs] == ["logits", "present.0.key", "present.0.value"]
    assert program.verification and cache.get_seq_length() == 3


def test_a_copy_of_a_recurrent_cache_shares_no_state():
    cache, layer = DynamicCache(), LinearAttentionLayer()
    layer.conv_states[0] = torch.ones(1, 2, 3)
    cache.layers.append(layer)
    assert "0.conv_state" in [containers.name_of(path) for path, _ in containers.leaves(cache)]
    copied = containers.rebuilt(cache, lambda _, x: None if x is None else x * 2).layers[0]
    copied.has_previous_state[0] = True
    assert (copied.conv_states[0].sum(), layer.conv_states[0].sum()) == (12, 6)
    assert not layer.has_previous_state[0]


def call_after(model, count):
    """The arguments for one more token after a padded prompt."""
    ids = torch.arange(4, 6 + 2 * count).view(2, -1)
    mask = torch.ones_like(ids)
    mask[0, : count // 2] = 0
    with torch.no_grad():
        cache = model(ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True).past_key_values
    return {"input_ids": ids[:, -1:], "attention_mask": mask, "past_key_values": cache}


def logits_of(file, call):
    tensors = {containers.name_of(path): x for path, x in containers.leaves(call)}
    return run(file, tensors)["logits"]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "Gemma3ForCausalLM",
            {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        ("MiniMaxForCausalLM", {"num_local_experts": 2}),  # it has tensors beside its layers
    ],
)
def test_a_cache_gives_what_the_model_gives_on_it(tmp_path, name, settings):
    model = saved(tmp_path, name, **LLAMA | settings)
    call = call_after(model, 8)
    onnxsmith.export(model, (), tmp_path / "model.onnx", kwargs=call)
    assert_same(logits_of(tmp_path / "model.onnx", call), model(**copy.deepcopy(call)).logits)


def test_full_windows_alone_do_not_tell_the_position(tmp_path):
    model = saved(tmp_path, "MistralForCausalLM", **LLAMA, sliding_window=6)
    with pytest.raises(RuntimeError, match="a full sliding window"):
        onnxsmith.export(model, kwargs=call_after(model, 8))
    axes = {f"past_key_values.{n}.{x}": {2: "past"} for n in (0, 1) for x in ("key", "value")}
    axes["attention_mask"] = {1: "past+1"}
    file = tmp_path / "model.onnx"
    onnxsmith.export(model, (), file, kwargs=call_after(model, 3), dynamic_axes=axes)
    assert_same(logits_of(file, call_after(model, 4)), model(**call_after(model, 4)).logits)
    with pytest.raises(Exception, match="input check"):
        logits_of(file, call_after(model, 5))
