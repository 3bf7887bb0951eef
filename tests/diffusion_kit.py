"""Tiny diffusers pipelines with random weights."""

import string

import diffusers
import torch
import transformers

PROMPTS = ["a boat on a lake", "two old mills"]


def clip_tokenizer():
    words = ["<|startoftext|>", "!", "<|endoftext|>"]
    words += [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    vocabulary = {word: number for number, word in enumerate(words)}
    return transformers.CLIPTokenizer(vocabulary, [], model_max_length=24, pad_token="!")


def t5_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    return transformers.T5Tokenizer([(x, -1.0) for x in pieces], extra_ids=0, model_max_length=32)


def clip(kind=transformers.CLIPTextModel):
    sizes = {"hidden_size": 8, "intermediate_size": 12, "projection_dim": 8, "vocab_size": 64}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 24}
    return kind(transformers.CLIPTextConfig(**sizes, bos_token_id=0, eos_token_id=2))


def t5():
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 12, "num_layers": 1, "num_heads": 2}
    return transformers.T5EncoderModel(transformers.T5Config(**sizes, vocab_size=64))


def vae(**settings):
    return diffusers.AutoencoderKL(
        block_out_channels=(4, 8),
        norm_num_groups=2,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        **settings,
    )


def unet(**settings):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        **{"cross_attention_dim": 8} | settings,
    )


def stable_diffusion(kind=diffusers.StableDiffusionPipeline, **components):
    own = {"vae": vae(), "text_encoder": clip(), "tokenizer": clip_tokenizer(), "unet": unet()}
    own |= {"scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)}
    own |= {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    return kind(**own | components)


def sdxl():
    added = {"addition_embed_type": "text_time", "addition_time_embed_dim": 4}
    added |= {"projection_class_embeddings_input_dim": 6 * 4 + 8, "use_linear_projection": True}
    return diffusers.StableDiffusionXLPipeline(
        vae=vae(),
        text_encoder=clip(),
        text_encoder_2=clip(transformers.CLIPTextModelWithProjection),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        unet=unet(cross_attention_dim=16, **added),
        scheduler=diffusers.EulerDiscreteScheduler(steps_offset=1),
    )


def sd3():
    sizes = {"attention_head_dim": 4, "num_attention_heads": 2, "caption_projection_dim": 8}
    sizes |= {"joint_attention_dim": 16, "pooled_projection_dim": 16, "pos_embed_max_size": 16}
    return diffusers.StableDiffusion3Pipeline(
        transformer=diffusers.SD3Transformer2DModel(
            sample_size=8, in_channels=4, out_channels=4, num_layers=2, **sizes
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=vae(shift_factor=0.06, use_quant_conv=False, use_post_quant_conv=False),
        text_encoder=clip(transformers.CLIPTextModelWithProjection),
        text_encoder_2=clip(transformers.CLIPTextModelWithProjection),
        text_encoder_3=t5(),
        tokenizer=clip_tokenizer(),
        tokenizer_2=clip_tokenizer(),
        tokenizer_3=t5_tokenizer(),
    )


def flux():
    sizes = {"attention_head_dim": 8, "num_attention_heads": 2, "axes_dims_rope": (2, 2, 4)}
    sizes |= {"joint_attention_dim": 16, "pooled_projection_dim": 8}
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16, num_layers=1, num_single_layers=1, guidance_embeds=True, **sizes
        ),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        vae=vae(shift_factor=0.1, use_quant_conv=False, use_post_quant_conv=False),
        text_encoder=clip(),
        text_encoder_2=t5(),
        tokenizer=clip_tokenizer(),
        tokenizer_2=t5_tokenizer(),
    )


def saved_pipeline(folder, make, **options):
    """The pipeline as it loads from `folder`."""
    torch.manual_seed(0)
    make(**options).save_pretrained(folder)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def painted(pipeline, **settings):
    generator = torch.Generator().manual_seed(1)
    return pipeline(**settings, generator=generator, output_type="np").images
