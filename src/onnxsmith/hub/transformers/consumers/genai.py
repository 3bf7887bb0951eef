"""`genai_config.json`, by which ONNX Runtime GenAI loads a decoder's folder."""

from __future__ import annotations

from pathlib import Path

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from onnxsmith import diagnostics
from onnxsmith.hub.fetching import write_json
from onnxsmith.hub.layout import MODEL
from onnxsmith.ir import Model
from onnxsmith.optimizer.runtime_fusions import can_share_cache
from onnxsmith.verifier.decoding import PAST_PREFIX, PRESENT_PREFIX

_PLAIN_INPUTS = ("input_ids", "attention_mask", "position_ids")
_KINDS = ("key", "value")
_CONTEXT_KEYS = ("seq_length", "max_position_embeddings", "max_seq_len", "max_target_positions")
# What transformers takes where a model says nothing. GenAI has other defaults, such as no top_k.
_SEARCH_DEFAULTS = {
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "length_penalty": 1.0,
}
_UNLIMITED_CONTEXT = 2048  # GenAI needs a number, where the model states none


def write_config(model: PreTrainedModel, graph: Model, folder: Path) -> None:
    """`graph` is the export of `model`. GenAI takes one kind of cache, alike in all layers."""
    inputs = {value.name: value for value in graph.graph.inputs}
    pasts = [value for name, value in inputs.items() if name not in _PLAIN_INPUTS]
    layers = len(pasts) // 2
    names = {f"{PAST_PREFIX}{layer}.{kind}" for layer in range(layers) for kind in _KINDS}
    if names != {past.name for past in pasts} or len({past.shape for past in pasts}) != 1:
        message = "genai_config.json is not written, as GenAI cannot hold this model's cache"
        diagnostics.report("no-genai-config", message)
        return
    config = model.config.get_text_config(decoder=True)
    _, heads, _, width = pasts[0].shape or ()
    context = _context_length(config)
    decoder = {
        "filename": MODEL,
        "session_options": {"log_id": "onnxruntime-genai", "provider_options": []},
        "head_size": width,
        "hidden_size": config.hidden_size,
        "num_attention_heads": getattr(config, "num_attention_heads", heads),
        "num_key_value_heads": heads,
        "num_hidden_layers": layers,
        "inputs": {name: name for name in _PLAIN_INPUTS if name in inputs}
        | {f"past_{kind}_names": f"{PAST_PREFIX}%d.{kind}" for kind in _KINDS},
        "outputs": {"logits": "logits"}
        | {f"present_{kind}_names": f"{PRESENT_PREFIX}%d.{kind}" for kind in _KINDS},
    }
    *_, vocab_size = graph.graph.outputs[0].shape or ()
    sizes = {"context_length": context, "vocab_size": vocab_size}
    search = {"max_length": context, "past_present_share_buffer": can_share_cache(graph, pasts)}
    settings = {
        "model": {
            "type": "decoder",
            **sizes,
            **_tokens(model.generation_config),
            "decoder": decoder,
        },
        "search": search | _search(model.generation_config, vocab_size),
    }
    write_json(folder / "genai_config.json", settings)


def _tokens(settings: GenerationConfig) -> dict[str, object]:
    end = settings.eos_token_id
    tokens = {"bos_token_id": settings.bos_token_id, "eos_token_id": end}
    padding = settings.pad_token_id
    tokens["pad_token_id"] = (
        (end[0] if isinstance(end, list) else end) if padding is None else padding
    )
    return {name: token for name, token in tokens.items() if token is not None}


def _context_length(config: PreTrainedConfig) -> int:
    stated = (getattr(config, key, None) for key in _CONTEXT_KEYS)
    return next((x for x in stated if isinstance(x, int) and x > 0), _UNLIMITED_CONTEXT)


def _search(settings: GenerationConfig, vocab_size: object) -> dict[str, object]:
    stated = {name: getattr(settings, name, None) for name in _SEARCH_DEFAULTS}
    search = _SEARCH_DEFAULTS | {name: x for name, x in stated.items() if x is not None}
    assert isinstance(vocab_size, int)
    # To transformers, 0 means every token. GenAI would take the most likely one.
    return {**search, "top_k": min(search["top_k"] or vocab_size, vocab_size)}
