import numpy as np
import pytest
import torch
import transformers
from hub_kit import LLAMA, TEXT, assert_same, padded_batch, run, saved

from onnxsmith import ir
from onnxsmith.diagnostics import HubError
from onnxsmith.hub import export_pretrained, generate, shards
from onnxsmith.hub.front_end import Request
from onnxsmith.hub.streaming import Streamed
from onnxsmith.hub.transformers.checkpoints import loading

MODELS = {
    "LlamaForCausalLM": LLAMA | {"tie_word_embeddings": True},
    "Gemma2ForCausalLM": LLAMA | {"hidden_size": 20},  # a buffer that bfloat16 would round
    "MixtralForCausalLM": LLAMA | {"num_local_experts": 3},  # its experts are merged on loading
}


@pytest.mark.parametrize("name", MODELS)
def test_streamed_weights_give_the_same_model(tmp_path, name):
    model = saved(tmp_path, name, torch.bfloat16, "4KB", **MODELS[name])
    with shards.opened(tmp_path, stream=True) as weights:
        streamed = loading.load(tmp_path, Request(), weights).model
    assert all(isinstance(weight, Streamed) for weight in streamed.parameters())
    inputs = padded_batch(True)
    with torch.no_grad():
        assert torch.equal(streamed(**inputs).logits, model(**inputs).logits)
    assert export_pretrained(tmp_path, tmp_path / "out", stream=True).decoding
    wanted = model.generate(**inputs, do_sample=False, max_new_tokens=8)[:, 7:]
    np.testing.assert_array_equal(generate(tmp_path / "out", inputs, 8), wanted)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", MODELS)
def test_weights_widened_beforehand_are_those_that_transformers_loads(tmp_path, name, dtype):
    saved(tmp_path, name, dtype, "4KB", **MODELS[name])
    with shards.opened(tmp_path, stream=None) as weights:
        ours = loading.load(tmp_path, Request(), weights).model
    theirs = getattr(transformers, name).from_pretrained(tmp_path, dtype=torch.float32)
    got, wanted = (dict([*x.named_parameters(), *x.named_buffers()]) for x in (ours, theirs))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def test_large_checkpoints_are_streamed_and_keep_their_type(tmp_path, monkeypatch):
    settings = TEXT | {"vocab_size": 40_000, "type_vocab_size": 1}
    model = saved(tmp_path, "BertModel", torch.bfloat16, **settings)
    monkeypatch.setattr(shards, "STREAMED_ABOVE", 500_000)
    export_pretrained(tmp_path, tmp_path / "out")
    file, inputs = tmp_path / "out/model.onnx", padded_batch(False)
    table = max(ir.load(file).graph.initializers, key=lambda value: value.const_value.size)
    assert table.dtype is ir.DataType.BFLOAT16
    assert_same(run(file, inputs), dict(model(**inputs)))


def test_a_truncated_shard_is_refused(tmp_path):
    saved(tmp_path, "BertModel", **TEXT)
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(HubError, match="model-unreadable"):
        export_pretrained(tmp_path, tmp_path / "out", stream=True)
