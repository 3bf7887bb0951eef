"""The fusions on Hugging Face models, against eager PyTorch."""

from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from rule_kit import op_types

import onnxsmith
from onnxsmith import ops

FUSED = {
    "gpt2": {"Attention": 1, "LayerNormalization": 3, "Gelu": 1, "Softmax": 0},
    "llama": {"Attention": 1, "RMSNormalization": 3, "RotaryEmbedding": 2, "Softmax": 0},
}


class Encoder(torch.nn.Module):
    def __init__(self, kind, attention):
        super().__init__()
        config = transformers.AutoConfig.for_model(
            kind, num_hidden_layers=1, hidden_size=32, num_attention_heads=4, vocab_size=50
        )
        config.update({"num_key_value_heads": 2, "intermediate_size": 48, "use_cache": False})
        self.model = transformers.AutoModel.from_config(config, attn_implementation=attention)
        for parameter in self.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


def padded_batch(batch, length):
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, :2] = 0  # under a causal mask, these two queries have no key
    return torch.randint(50, (batch, length)), mask


@pytest.mark.parametrize("opset", [18, 23])
@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", FUSED)
def test_exported_models_fuse(kind, attention, opset):
    torch.manual_seed(0)
    module, axes = Encoder(kind, attention).eval(), ({0: "batch", 1: "length"},) * 2
    program = onnxsmith.export(
        module, padded_batch(2, 6), dynamic_shapes=axes, opset_version=opset, verify=False
    )
    model = onnxsmith.optimize(program.model, opset_version=23)
    counts = Counter(op_types(model))
    assert {name: counts[name] for name in FUSED[kind]} == FUSED[kind]
    ids, mask = padded_batch(3, 7)
    (got,) = ops.Session(model).run({"ids": ids.numpy(), "mask": mask.numpy()})
    np.testing.assert_allclose(got, module(ids, mask).detach(), atol=1e-4)
