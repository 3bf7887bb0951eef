"""Tiny transformers models with random weights, saved to folders."""

import copy

import numpy as np
import tokenizers
import torch
import transformers

from onnxsmith import ops

WORDS = ["<pad>", "<s>", "</s>", "<unk>", "the", "old", "boat", "mill", "yes", "no", "."]
TOKENS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
CORE = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
CORE["intermediate_size"] = 24
TEXT = CORE | TOKENS
LLAMA = TEXT | {"num_key_value_heads": 1, "head_dim": 8}
SIDES = {"layers": 1, "attention_heads": 2, "ffn_dim": 24}
BART = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in SIDES.items()}
BART |= TOKENS | {"d_model": 16, "decoder_start_token_id": 1, "decoder_layers": 2}
VIT = CORE | {"model_type": "vit", "num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
_CROSSING = {"is_decoder": True, "add_cross_attention": True}
_TROCR = {"model_type": "trocr", "d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 2}
_GPT2 = {"model_type": "gpt2", "n_embd": 16, "n_layer": 1, "n_head": 2}
# Of vision encoder-decoders. The first projects the encoder's result to its own width.
CAPTIONERS = {
    name: {"encoder": VIT, "decoder": TOKENS | _CROSSING | decoder, "decoder_start_token_id": 1}
    | {"pad_token_id": 0, "eos_token_id": 2}
    for name, decoder in {"trocr": _TROCR | {"decoder_ffn_dim": 24}, "gpt2": _GPT2}.items()
}


def saved(folder, class_name, dtype=torch.float32, shard="1GB", **settings):
    """The model as it loads from `folder`. Its weights are large enough to show a wrong mask."""
    torch.manual_seed(0)
    kind = getattr(transformers, class_name)
    model = kind(kind.config_class(**copy.deepcopy(settings)))
    for weight in model.parameters():
        if weight.ndim > 1 and weight.requires_grad:
            weight.data.normal_(0, 1.5 * weight[0].numel() ** -0.5)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    return kind.from_pretrained(folder, dtype=torch.float32)


def save_tokenizer(folder):
    words = WORDS + [f"w{number}" for number in range(len(WORDS), 64)]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: n for n, word in enumerate(words)}, "<unk>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    tokenizer.save_pretrained(folder)
    return tokenizer


def padded_batch(left, length=7):
    mask = torch.tensor([[1] * length, [1] * 3 + [0] * (length - 3), [1] + [0] * (length - 1)])
    mask = mask.flip(1) if left else mask
    ids = torch.randint(4, 64, mask.shape, generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids * mask, "attention_mask": mask}


def run(file, inputs):
    session = ops.Session(file)
    results = session.run({name: np.asarray(inputs[name]) for name in session.input_names})
    return dict(zip(session.output_names, map(torch.from_numpy, results)))


def assert_same(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-4)
