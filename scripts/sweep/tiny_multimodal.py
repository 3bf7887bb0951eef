"""Tiny vision-language and audio-language models, each with a processor that suits it.

A config alone does not say how its pictures are cut or which tokens stand for them, so the
processor is built from its defaults, and the two are then made to agree.
"""

from __future__ import annotations

import copy
import inspect
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image
from transformers.models.auto import (
    feature_extraction_auto,
    image_processing_auto,
    processing_auto,
    video_processing_auto,
)

from .multimodal_settings import SETTINGS, Settings

WIDTH, VOCABULARY, MOST_WEIGHTS = 256, 512, 80e6
SIDE = 8  # of a picture or a tile, in patches
# Heads stay 128 wide, since rotary sections that no config names assume that.
SMALL = {
    WIDTH: """hidden_size d_model embed_dim out_hidden_size projection_dim word_embed_proj_dim
        text_hidden_size output_dim projector_hidden_size encoder_hidden_size hidden_dim
        output_proj_dims projector_output_dim projector_input_dim vision_output_dim embedding_size
        mm_embed_dim mm_hidden_size""",
    64: """intermediate_size ffn_dim d_ff encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp
        mlp_dim moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        dense_intermediate_size kv_lora_rank q_lora_rank projection_intermediate_size""",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: """num_attention_heads num_key_value_heads num_heads attention_heads n_heads depth layers
        encoder_attention_heads decoder_attention_heads num_hidden_layers num_layers moe_k moe_topk
        encoder_layers decoder_layers num_experts_per_tok linear_num_key_heads
        linear_num_value_heads""",
    1: "n_group topk_group first_k_dense_replace bos_token_id decoder_start_token_id",
    0: "pad_token_id",
    3: "eos_token_id",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
}
_GRIDS = ((1, 2), (2, 1), (2, 2), (3, 1), (1, 3))
_LAYER_COUNTS = ("num_hidden_layers", "depth", "num_layers")
_FROM_CONFIG = ("num_query_tokens", "vision_feature_select_strategy", "spatial_merge_size")
# For processors without a chat template: what a text starts with, or None if they write it.
_MARKERS = {
    "ChameleonProcessor": "<image>",
    "GotOcr2Processor": None,
    "Pix2StructProcessor": None,
    "PPFormulaNetProcessor": None,
}
_USUAL_PARTS = {
    "image_processor": "CLIPImageProcessor",
    "video_processor": "Qwen2VLVideoProcessor",
    "feature_extractor": "WhisperFeatureExtractor",
}
_PART_CLASSES = {
    "image_processor": image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES,
    "video_processor": video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES,
    "feature_extractor": feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
    "audio_processor": feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
}


def tiny_config(name: str, class_name: str) -> Any:
    kind, own = getattr(transformers, class_name).config_class, SETTINGS.get(name, Settings())
    changes = {"text_config": own.text, "vision_config": own.vision} | own.config
    settings = _merged(_shrunk(kind().to_dict()), {x: y for x, y in changes.items() if y})
    if settings.get("image_grid_pinpoints"):
        side = settings["vision_config"]["image_size"]
        settings["image_grid_pinpoints"] = [[side * y, side * x] for y, x in _GRIDS]
    ids = _token_ids(_processor(name, kind.from_dict(copy.deepcopy(settings))))
    if "vocabulary_map" in settings:
        settings["vocabulary_map"] |= {"<image>": ids["image"]}
    config = kind.from_dict(_with_tokens(settings, ids))
    config.name_or_path, config.architectures = name, [class_name]
    return config


def save_tiny(config: Any, folder: Path) -> None:
    kind = getattr(transformers, config.architectures[0])
    processor = _processor(config.name_or_path, config)
    with torch.device("meta"):
        if (count := kind(config).num_parameters()) > MOST_WEIGHTS:
            raise ValueError(f"it does not shrink below {count:,} weights")
    model = kind(config)
    for weight in model.parameters():  # some start as zeros, which hide faults
        weight.data += 0.03 * torch.randn_like(weight)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)


def requests(processor: Any, sizes: list[list[tuple[int, int]]], seconds: list[list[float]]) -> Any:
    """A batch whose rows have pictures of these sizes, and sounds of these lengths."""
    random, rows = np.random.default_rng(1), []
    for row in range(max(len(sizes), len(seconds))):
        content: list[dict[str, Any]] = []
        for size in sizes[row] if sizes else ():
            picture = Image.fromarray(random.integers(0, 256, (*size, 3), np.uint8))
            content.append({"type": "image", "image": picture})
        for length in seconds[row] if seconds else ():
            sound = random.standard_normal(int(length * 16000), np.float32) / 10
            content.append({"type": "audio", "audio": sound})
        content.append({"type": "text", "text": "Why? " * row + "Tell me."})
        rows.append([{"role": "user", "content": content}])
    options = {"text_kwargs": {"padding": True, "padding_side": "left"}}
    if not processor.chat_template:
        return _without_template(processor, [row[0]["content"] for row in rows], options)
    return processor.apply_chat_template(
        rows, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=options
    )


def _without_template(processor: Any, rows: list[list[dict[str, Any]]], options: Any) -> Any:
    pictures = [item["image"] for row in rows for item in row if "image" in item]
    if len(pictures) != len(rows):
        raise ValueError("it takes one picture for each text")
    marker = _MARKERS.get(type(processor).__name__, "")
    texts = None if marker is None else [marker + row[-1]["text"] for row in rows]
    return processor(images=pictures, text=texts, return_tensors="pt", **options)


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    depth = next((settings[x] for x in _LAYER_COUNTS if isinstance(settings.get(x), int)), None)
    sizes = {name: size for size, words in SMALL.items() for name in words.split()}
    small = {}
    for name, value in settings.items():
        if name in ("per_layer_config", "dtype"):  # they are derived again
            continue
        if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            value = _shrunk(value)
        elif name in sizes and (type(value) is int or (value and name.endswith("token_id"))):
            value = sizes[name]
        elif isinstance(value, list) and len(value) == depth:  # a layer of two of its kinds
            value = [value[0], next((x for x in value if x != value[0]), value[0])]
        elif name in ("deepstack_visual_indexes", "fullatt_block_indexes", "global_attn_indexes"):
            value = [1]
        small[name] = value
    if all(type(settings.get(name)) is int for name in ("image_size", "patch_size")):
        small["image_size"] = SIDE * settings["patch_size"]
    return small


def _merged(settings: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = settings | changes
    for name, value in settings.items():
        if isinstance(value, dict) and isinstance(changes.get(name), dict):
            merged[name] = _merged(value, changes[name])
    return merged


def _with_tokens(settings: dict[str, Any], ids: dict[str, int]) -> dict[str, Any]:
    """A token that the processor does not know gets an id that no text has."""
    result = dict(settings)
    for place, (name, value) in enumerate(settings.items()):
        if isinstance(value, dict) and name.endswith(("config", "encoder", "decoder")):
            result[name] = _with_tokens(value, ids)
        elif found := re.fullmatch(r"(\w+?)_(token_id|token_index|patch_id)", str(name)):
            is_large = isinstance(value, int) and value >= VOCABULARY
            result[name] = ids.get(found[1], VOCABULARY - 1 - place if is_large else value)
    return result


def _token_ids(processor: Any) -> dict[str, int]:
    tokenizer = processor.tokenizer
    named = tokenizer.special_tokens_map | vars(processor)
    ids = {
        name.removesuffix("_token"): tokenizer.convert_tokens_to_ids(str(token))
        for name, token in named.items()
        if name.endswith("_token") and str(token) in tokenizer.get_vocab()
    }
    # What a processor repeats is not always the token that it is given.
    if hasattr(processor, "image_processor"):
        batch = requests(processor, [[(90, 120)]], [])
        counts = Counter(batch["input_ids"][0].tolist() if "input_ids" in batch else ())
        for token, count in counts.most_common(1):
            if count > 3:
                ids["image"] = token
    return ids


def _processor(name: str, config: Any) -> Any:
    own = SETTINGS.get(name, Settings())
    names = [own.like, name] if own.like else [name]
    guess = type(config).__name__.replace("Config", "Processor")
    kind = getattr(transformers, _listed(processing_auto.PROCESSOR_MAPPING_NAMES, names) or guess)
    vision = getattr(config, "vision_config", config)
    known = {x: getattr(config, x, None) for x in _FROM_CONFIG}
    known["patch_size"] = getattr(vision, "patch_size", None)
    known["num_additional_image_tokens"] = int("clip" in vision.model_type.split("_"))
    taken = inspect.signature(kind.__init__).parameters
    arguments = {x: value for x, value in known.items() if x in taken and value is not None}
    for part in kind.get_attributes():
        if "tokenizer" in part:
            arguments[part] = _tokenizer(kind)
        else:
            class_name = _listed(_PART_CLASSES[part], names) or _USUAL_PARTS[part]
            changes = own.pictures if part == "image_processor" else {}
            arguments[part] = _part(getattr(transformers, class_name), changes, config)
    processor = kind(**arguments | own.processor)
    if own.has_template and "chat_template" in taken:
        processor.chat_template = _template(processor, own.marker)
    return processor


def _listed(classes: dict[str, Any], names: list[str]) -> str | None:
    found = next((classes[name] for name in names if classes.get(name)), None)
    return found.get("torchvision") or found["pil"] if isinstance(found, dict) else found


def _defaults(kind: Any) -> dict[str, Any]:
    if hasattr(kind, "font"):  # without which it cannot be described
        return kind(font=__file__, draw_on_frames=False).to_dict()
    return kind().to_dict()


def _part(kind: Any, changes: dict[str, Any], config: Any) -> Any:
    default, vision = _defaults(kind), getattr(config, "vision_config", config)
    known = {
        "patch_size": getattr(vision, "patch_size", None),
        "merge_size": getattr(vision, "spatial_merge_size", None),
        "temporal_patch_size": getattr(vision, "temporal_patch_size", None),
        "draw_on_frames": False,
        "font": __file__,  # any file does, as nothing is drawn
        "image_grid_pinpoints": getattr(config, "image_grid_pinpoints", None),
        "feature_size": getattr(getattr(config, "audio_config", None), "num_mel_bins", None),
    }
    if isinstance(side := getattr(vision, "image_size", None), int):
        for name in ("size", "crop_size", "max_image_size"):
            sizes = default.get(name)
            if isinstance(sizes, dict) and not {"longest_edge", "shortest_edge"} <= set(sizes):
                known[name] = dict.fromkeys(sizes, side)
    fitting = {x: y for x, y in known.items() if y is not None and type(default.get(x)) is type(y)}
    return kind(**fitting | changes)


def _tokenizer(kind: Any) -> Any:
    """It reads bytes, and has each special token that the processor's code speaks of."""
    code = inspect.getsource(inspect.getmodule(kind))
    special = ["<pad>", "<s>", "<unk>", "</s>"]
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: number for number, token in enumerate(special + letters)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    names = set(re.findall(r"""tokenizer(?:\.|, ["'])(\w+_token)(?:_id)?\b""", code))
    names |= set(re.findall(r'^ +"(image\w*_token)",$', code, re.MULTILINE))
    names -= {"pad_token", "bos_token", "eos_token", "unk_token", "add_bos_token", "add_eos_token"}
    fixed = dict(re.findall(r"""self\.(\w+_token) = ["']([^"']+)["']$""", code, re.MULTILINE))
    named = {name: fixed.get(name, f"<{name.removesuffix('_token')}>") for name in sorted(names)}
    if ".image_token.content" in code:  # it adds that token itself
        named.pop("image_token", None)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        extra_special_tokens=named,
        **dict(zip(("pad_token", "bos_token", "unk_token", "eos_token"), special)),
    )
    literals = re.findall(r"""["'](<[^\s"'{}<>]+>|\[[A-Z_]+\])["']""", code)
    literals += re.findall(r'_TOKEN = "([^"]+)"', code)
    tokenizer.add_tokens(sorted({*literals, *fixed.values()}), special_tokens=True)
    return tokenizer


def _template(processor: Any, picture: str) -> str:
    def marker(kind: str, wrapper: str) -> str:
        def token(*names: str) -> str:
            owners = (processor, processor.tokenizer)
            return str(next(filter(None, (getattr(x, y, "") for x in owners for y in names)), ""))

        start = token(f"{wrapper}_start_token", f"{wrapper}_bos_token", f"{kind}_start_token")
        end = token(f"{wrapper}_end_token", f"{wrapper}_eos_token", f"{kind}_end_token")
        return start + token(f"{kind}_placeholder_token", f"{kind}_token") + end

    return (
        "<s>{% for message in messages %}{% for item in message.content %}"
        f"{{% if item.type == 'image' %}}{picture or marker('image', 'vision')}\n"
        f"{{% elif item.type == 'audio' %}}{marker('audio', 'audio')}\n"
        "{% else %}{{ item.text }}{% endif %}{% endfor %}{% endfor %}"
    )
