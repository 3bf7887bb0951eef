"""The caches of transformers, as inputs and outputs."""

import torch
import transformers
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
