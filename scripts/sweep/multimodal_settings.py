"""What a tiny multimodal model and its processor need, besides the general rules, to run at all.

A checkpoint's files hold such settings, and the defaults of its classes do not.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Settings:
    """`like` names the architecture whose processor serves. The dicts are keyword arguments."""

    like: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    text: dict[str, Any] = field(default_factory=dict)
    vision: dict[str, Any] = field(default_factory=dict)
    processor: dict[str, Any] = field(default_factory=dict)
    pictures: dict[str, Any] = field(default_factory=dict)
    marker: str = ""  # what stands for a picture in a text, if the processor does not tell
    has_template: bool = True


def square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}


def _sections(*sizes: int) -> dict[str, Any]:
    return {"rope_parameters": {"mrope_section": list(sizes)}}


_VQ = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1}
_SAM = {"image_size": 1024, "hidden_size": 32, "global_attn_indexes": []}
_GLM = _sections(16, 24, 24)
_GEMMA3 = Settings(
    config={"mm_tokens_per_image": 16},
    processor={"image_seq_length": 16},
    text={"sliding_window": 24},
)
_BLIP2 = Settings(config={"num_query_tokens": 6}, has_template=False)
_INTERNVL = Settings(
    vision={"image_size": [112, 112]},
    pictures={"size": square(112)},
    processor={"image_seq_length": 16},
)
_GOT = {"image_size": 1024, "hidden_size": 32, "global_attn_indexes": []}
_OCR = Settings(
    vision={"sam_config": _SAM | {"downsample_channels": [32, 256]}},
    text={"mlp_layer_types": ["dense", "sparse"], "num_experts_per_tok": 2},
)
_MOLMO = Settings(
    config={"adapter_config": {"vision_feature_layer": [1, 0]}},
    text={"rope_scaling_layers": [0, 1]},
)
_MUSE = Settings(config={"out_hidden_size": 1024}, text={"moe_hidden_size": 64})
_INKLING = {"unpadded_vocab_size": 512, "swa_num_attention_heads": 2, "swa_num_key_value_heads": 2}
_ENCODERS = {"num_filters": 2, "depths": [1] * 7}
_GEMMA4_PICTURES = {"max_soft_tokens": 70}

SETTINGS = {
    "apertus1p5": Settings(
        config={
            "audio_config": {"codebook_dim": 256, "decoder_num_layers": 1, "codebook_size": 32},
            "image_token_offset": 448,
            "audio_token_offset": 480,
        },
        vision=_VQ | {"codebook_size": 32, "channel_multiplier": [1] * 5},
    ),
    "aria": Settings(
        vision={"image_size": 980, "patch_size": 28},
        processor={"size_conversion": {490: 128, 980: 128}},
    ),
    "aya_vision": Settings(processor={"img_size": 112, "patch_size": 28}),
    "blip": Settings(has_template=False),
    "blip-2": _BLIP2,
    "chameleon": Settings(
        config={
            "vq_config": _VQ | {"num_embeddings": 10, "resolution": 8},
            "vocabulary_map": {f"IMGIMG{x}Z": 400 + i for i, x in enumerate("ABCDEFGHIJ")},
        },
        pictures={"size": {"shortest_edge": 8}, "crop_size": square(8)},
        processor={"image_seq_length": 16},
    ),
    "cohere2_vision": Settings(
        pictures={"patch_size": 4}, config={"alignment_intermediate_size": 64}
    ),
    "cohere_compass": Settings(
        text={
            "rope_parameters": {
                kind: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [24, 20, 20]}
                for kind in ("full_attention", "sliding_attention")
            }
        }
    ),
    "cosmos3_omni": Settings(like="qwen3_vl"),
    "deepseek_ocr2": _OCR,
    "deepseek_vl": Settings(processor={"num_image_tokens": 64}),
    "deepseek_vl_hybrid": Settings(
        config={"high_res_vision_config": {"global_attn_indexes": [1]}},
        pictures={"high_res_size": square(128)},
        processor={"num_image_tokens": 64},
    ),
    "dots3_note": Settings(
        vision={"adapter_in_dim": 256, "adapter_out_dim": 256},
        config={"audio_config": {"adapter_out_dim": 256, "adapter_input_size": 256}},
    ),
    "emu3": Settings(
        config={
            "vq_config": _VQ
            | {
                "codebook_size": 10,
                "embed_dim": 4,
                "attn_resolutions": [],
                "channel_multiplier": [1] * 4,
                "hidden_size": 32,
            },
            "vocabulary_map": {f"<|visual token {i:06}|>": 400 + i for i in range(10)}
            | {"<|extra_200|>": 399},
        },
        pictures={"min_pixels": 256, "max_pixels": 4096},
    ),
    "fast_vlm": Settings(
        like="llava",
        vision={"architecture": "fastvit_t8", "hidden_size": 768},
        processor={"patch_size": 32},
    ),
    "florence2": Settings(
        pictures={"image_seq_length": 5, "size": square(64), "crop_size": square(64)},
        vision={
            "depths": [1, 1, 1, 1],
            "embed_dim": [16] * 4,
            "num_heads": [2] * 4,
            "num_groups": [2] * 4,
        },
        has_template=False,
    ),
    "fuyu": Settings(has_template=False),
    "gemma3": _GEMMA3,
    "gemma3n": Settings(text={"num_kv_shared_layers": 0}),
    "gemma4": Settings(
        vision={"hidden_size": 256, "num_hidden_layers": 2, "intermediate_size": 64},
        pictures=_GEMMA4_PICTURES,
    ),
    "gemma4_unified": Settings(
        vision={"mm_embed_dim": 256, "output_proj_dims": 256}, pictures=_GEMMA4_PICTURES
    ),
    "glm46v": Settings(text=_GLM),
    "glm4v": Settings(text=_GLM),
    "glm4v_moe": Settings(like="glm4v"),
    "glm5_next": Settings(text={"linear_num_heads": 2, "linear_head_dim": 16, "index_n_heads": 2}),
    "glm_ocr": Settings(like="glm46v", text=_GLM),
    "glmga": Settings(like="glm46v", text=_GLM),
    "got_ocr2": Settings(vision=_GOT, has_template=False),
    "granite4_vision": Settings(
        config={
            "downsample_rate": "4/8",
            "deepstack_layer_map": [[-1, 0]],
            "spatial_target_layers": [1, 1, 1, 1],
        },
        processor={"downsample_rate": "4/8"},
    ),
    "granite_docling": Settings(processor={"image_seq_len": 4}),
    "hunyuan_vl": Settings(text={"head_dim": 128} | _sections(16, 16, 16, 16)),
    "idefics3": Settings(processor={"image_seq_len": 16}, pictures={"size": {"longest_edge": 512}}),
    "inkling2": Settings(text=_INKLING),
    "inkling2_loop": Settings(text=_INKLING),
    "inkling_mm_model": Settings(text=_INKLING, vision={"n_layers": 2}),
    "instructblip": _BLIP2,
    "instructblipvideo": _BLIP2,
    "internvl": _INTERNVL,
    "janus": Settings(config={"vq_config": _VQ}, processor={"num_image_tokens": 64}),
    "kimi_k25": Settings(config={"projection_hidden_size": 256}),
    "kosmos-2": Settings(has_template=False),
    "kosmos-2.5": Settings(has_template=False),
    "lighton_ocr": Settings(vision={"head_dim": 128}),
    "llama4": Settings(text={"moe_layers": [1]}, vision={"intermediate_size": 1024}),
    "llava_onevision": Settings(processor={"num_image_tokens": 64}),
    "llava_onevision1_5": Settings(pictures={"temporal_patch_size": 1}),
    "mistral3": Settings(vision={"head_dim": 128}),
    "mllama": Settings(
        text={"cross_attention_layers": [1]},
        vision={"intermediate_layers_indices": [0], "vision_output_dim": 512},
    ),
    "molmo2": _MOLMO,
    "molmo3": Settings(
        config={"adapter_config": {"vision_feature_layer": [1, 0], "head_dim": 128}},
        text={"rope_scaling_layers": [0, 1]},
        vision={"head_dim": 128},
    ),
    "muse_glimmer": _MUSE,
    "muse_spark": _MUSE,
    "musicflamingo": Settings(like="audioflamingo3"),
    "nemo_speechlm": Settings(
        config={
            "audio_config": {"diarization_config": {"head_config": {"audio_hidden_size": 256}}}
        },
        text={"mamba_num_heads": 8, "ssm_state_size": 16, "n_groups": 2},
    ),
    "nemotron_h_omni": Settings(
        config={"vision_hidden_size": 256},
        text={"mamba_num_heads": 8, "ssm_state_size": 16, "n_groups": 2},
    ),
    "ovis2": Settings(processor={"image_seq_length": 64}),
    "ovis2_5": Settings(marker="<image>"),
    "paligemma": Settings(pictures={"image_seq_length": 64}, has_template=False),
    "perception_lm": Settings(
        config={"projector_pooling_ratio": 2},
        vision={
            "architecture": "vit_pe_core_tiny_patch16_384",
            "model_args": {"embed_dim": 192, "depth": 1, "img_size": [64, 64], "global_pool": ""},
        },
        processor={"patch_size": 16},
        pictures={"tile_size": 64, "max_num_tiles": 4},
    ),
    "pix2struct": Settings(text={"d_kv": 128}, vision={"d_kv": 128}, has_template=False),
    "pp_chart2table": Settings(vision=_GOT, like="got_ocr2", has_template=False),
    "pp_formulanet": Settings(
        vision={"decoder_hidden_size": 256, "image_size": 128}, has_template=False
    ),
    "qianfan_ocr": _INTERNVL,
    "qwen2_5_omni_thinker": Settings(like="qwen2_5_omni", config={"vision_start_token_id": 600}),
    "qwen3_omni_moe_thinker": Settings(
        like="qwen3_omni_moe", config={"vision_start_token_id": 600}
    ),
    "qwen3_vl_moe": Settings(like="qwen3_vl"),
    "qwen4_exp": Settings(
        text={
            "indexer_n_heads": 2,
            "indexer_kv_heads": 1,
            "indexer_head_dim": 256,
            "indexer_budget": 16,
            "indexer_compress_ratio": 4,
        }
    ),
    "shieldgemma2": replace(_GEMMA3, like="gemma3"),
    "smolvlm": Settings(
        like="idefics3",
        processor={"image_seq_len": 16},
        pictures={"size": {"longest_edge": 512}},
    ),
    "step3p7": Settings(
        text={"sliding_window": 24},
        pictures={"patch_size": 224, "size": square(224)},
        vision={"image_size": 224},
    ),
    "t5gemma2": Settings(
        config={"encoder": {"mm_tokens_per_image": 16}},
        pictures={"size": square(128)},
        processor={"image_seq_length": 16},
    ),
    "udop": Settings(has_template=False),
    "unlimited_ocr": _OCR,
    "vibevoice_asr": Settings(
        config={
            "acoustic_tokenizer_encoder_config": _ENCODERS,
            "semantic_tokenizer_encoder_config": _ENCODERS,
        }
    ),
    "vipllava": Settings(
        config={"vision_feature_layers": [-2, -1]},
        processor={"vision_feature_select_strategy": "default"},
    ),
}
