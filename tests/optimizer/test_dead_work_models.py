"""Dead work in the families of text models, as we export them and as torch.onnx does."""

import io

import onnx
import pytest
import torch
import transformers
from padding_kit import (
    AXES,
    MASKS,
    ODD_MASKS,
    assert_matches,
    call,
    default_session,
    export,
    rows_in_layers,
)

import onnxsmith
from onnxsmith import ir
from onnxsmith.optimizer.dead_work import sequences

SIZES = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "initializer_range": 0.3,
    "pad_token_id": 0,
}
CONFIGS = {
    "bert": {},
    "roberta": {},
    "deberta-v2": {
        "relative_attention": True,
        "pos_att_type": ["p2c", "c2p"],
        "position_buckets": 8,
        "pooler_hidden_size": 32,
    },
    "modernbert": {"local_attention": 4, "global_attn_every_n_layers": 2},
    "t5": {"d_kv": 8, "d_ff": 48},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False},
    "gpt2": {"use_cache": False},
}


class Embedder(torch.nn.Module):
    def __init__(self, family, pooling, attention=None):
        super().__init__()
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES, **CONFIGS[family])
        head = transformers.AutoModelForTextEncoding if family == "t5" else transformers.AutoModel
        self.model = head.from_config(config, attn_implementation=attention)
        self.pooling = pooling
        self.eval()

    def forward(self, ids, mask):
        tokens = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        if self.pooling == "first":
            return tokens[:, 0]
        if self.pooling == "last":
            return tokens[torch.arange(ids.shape[0]), mask.sum(1) - 1]
        return (tokens * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


@pytest.fixture(autouse=True)
def loop_on_short_sequences(monkeypatch):
    """With this cost, some of the masks take the loop, and others do not."""
    monkeypatch.setattr(sequences, "_TURN_COST", 32 * 4)


def assert_skips_padding(model):
    assert max(rows_in_layers(model, ODD_MASKS[[0, 0, 0, 0]])) == 4 * 5


@pytest.mark.parametrize(
    "case",
    [
        "bert mean eager",
        "roberta first",
        "deberta-v2 mean",
        "deberta-v2 first",
        "modernbert mean",
        "modernbert first eager",
        "t5 mean",
        "qwen3 last",
        "qwen3 mean eager",
        "gpt2 last",
    ],
)
def test_our_exports(case):
    module = Embedder(*case.split())
    model = export(module).model
    assert_skips_padding(model)
    assert_matches(model, module)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", ["bert first", "deberta-v2 mean", "t5 mean", "qwen3 last"])
def test_files_of_torch_onnx(case):
    module, file = Embedder(*case.split()), io.BytesIO()
    example = tuple(call(ODD_MASKS[:2]).values())
    torch.onnx.export(module, example, file, dynamo=False, input_names=[*AXES], dynamic_axes=AXES)
    model = ir.from_proto(onnx.load_from_string(file.getvalue()))
    original = default_session(model)

    def reference(**inputs):
        return torch.from_numpy(original.run(None, {k: x.numpy() for k, x in inputs.items()})[0])

    onnxsmith.optimize(model, target="onnxruntime")
    assert_skips_padding(model)
    assert_matches(model, reference, [mask for mask in MASKS if mask.size])
