"""The settings of tiny models that have several parts, or that speak."""

from hub_kit import CORE, TEXT

_TOWERS = {
    "text_config": TEXT | {"num_hidden_layers": 1},
    "vision_config": CORE | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8},
}
CLIP, SIGLIP = _TOWERS | {"projection_dim": 4}, _TOWERS

_PROMPTING = {
    "prompt_encoder_config": {"hidden_size": 16, "image_size": 32, "patch_size": 8},
    "mask_decoder_config": CORE | {"num_hidden_layers": 1, "mlp_dim": 24, "iou_head_hidden_dim": 8},
}
_SAM_VISION = CORE | {"image_size": 32, "patch_size": 8, "output_channels": 16, "num_pos_feats": 8}
SAM = _PROMPTING | {"vision_config": _SAM_VISION | {"window_size": 3, "global_attn_indexes": [1]}}
_HIERA = {
    "model_type": "sam2_hiera_det_model",
    "hidden_size": 4,
    "image_size": [32, 32],
    "patch_stride": [2, 2],
    "num_query_pool_stages": 2,
    "blocks_per_stage": [1, 1, 1],
    "embed_dim_per_stage": [4, 8, 16],
    "num_attention_heads_per_stage": [1, 1, 1],
    "window_size_per_stage": [4, 4, 2],
    "global_attention_blocks": [],
}
SAM2 = _PROMPTING | {
    "vision_config": {
        "backbone_config": _HIERA,
        "backbone_channel_list": [16, 8, 4],
        "backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]],
        "fpn_hidden_size": 16,
        "fpn_top_down_levels": [2],
    }
}

_UPSAMPLING = {"upsample_initial_channel": 8, "upsample_rates": [2], "upsample_kernel_sizes": [4]}
_UPSAMPLING |= {"resblock_kernel_sizes": [3], "resblock_dilation_sizes": [[1]]}
VITS = _UPSAMPLING | {"vocab_size": 64, "hidden_size": 8, "num_hidden_layers": 1, "ffn_dim": 8}
VITS |= {"flow_size": 4, "spectrogram_bins": 5, "depth_separable_num_layers": 1}
VITS |= {"duration_predictor_num_flows": 2, "prior_encoder_num_flows": 1}
VITS |= {"prior_encoder_num_wavenet_layers": 1, "posterior_encoder_num_wavenet_layers": 1}
VOCODER = _UPSAMPLING | {"model_in_dim": 6, "normalize_before": False}
FASTSPEECH = {"vocab_size": 64, "hidden_size": 8, "num_mel_bins": 6}
FASTSPEECH |= {"encoder_layers": 1, "decoder_layers": 1}
# With a narrow encoder, verification could afford the branch for over 5,000 tokens, and be slow.
FASTSPEECH |= {"encoder_linear_units": 2**17, "decoder_linear_units": 8}
FASTSPEECH |= {"speech_decoder_postnet_layers": 1, "speech_decoder_postnet_units": 8}
for predictor in ("duration", "energy", "pitch"):
    FASTSPEECH |= {f"{predictor}_predictor_layers": 1, f"{predictor}_predictor_channels": 8}
