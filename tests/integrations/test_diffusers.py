"""Real diffusers pipelines, with tiny random weights, under `hrx.enable`."""

import diffusers
import pytest
import torch
from model_support import relative_error

import hrx_runtime as hrx

NO_TEXT_MODELS = {"text_encoder": None, "tokenizer": None}
BLOCKS = {"block_out_channels": (32, 64), "layers_per_block": 1}


def image_vae(**changes):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(latent_channels=4, **BLOCKS, **blocks, **changes)


def unet():
    model = diffusers.UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=2,
        sample_size=8,
        **BLOCKS,
    )
    pipeline = diffusers.StableDiffusionPipeline(
        image_vae(),
        unet=model,
        scheduler=diffusers.DDIMScheduler(clip_sample=False, steps_offset=1),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
        **NO_TEXT_MODELS,
    )
    inputs = {"prompt_embeds": (1, 77, 32), "negative_prompt_embeds": (1, 77, 32), "latents": (1, 4, 8, 8)}
    return pipeline, inputs, {"guidance_scale": 2.0}


def flux():
    model = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=32,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(8, 12, 12),
    )
    pipeline = diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(),
        image_vae(shift_factor=0.1),
        transformer=model,
        text_encoder_2=None,
        tokenizer_2=None,
        **NO_TEXT_MODELS,
    )
    return (
        pipeline,
        {"prompt_embeds": (1, 9, 32), "pooled_prompt_embeds": (1, 32), "latents": (1, 16, 16)},
        {},
    )


def wan():
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=2, attention_head_dim=24, text_dim=32, ffn_dim=32, num_layers=1
    )
    pipeline = diffusers.WanPipeline(
        vae=diffusers.AutoencoderKLWan(base_dim=8, dim_mult=[1, 1, 1, 2], num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=model,
        **NO_TEXT_MODELS,
    )
    inputs = {"prompt_embeds": (1, 9, 32), "latents": (1, 16, 2, 2, 2)}
    return pipeline, inputs, {"num_frames": 5, "guidance_scale": 1.0}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("make", [unet, flux, wan])
def test_a_pipeline_is_as_close_to_float32_as_stock_is(device, make, dtype):
    pipeline, shapes, options = make()
    pipeline.set_progress_bar_config(disable=True)
    inputs = {name: torch.randn(shape) for name, shape in shapes.items()}

    def picture(dtype):
        given = {name: x.to(device, dtype) for name, x in inputs.items()}
        pipeline.to(device, dtype, silence_dtype_warnings=True)
        return pipeline(height=16, width=16, num_inference_steps=2, output_type="pt", **given, **options)[
            0
        ].float()

    pipeline.to(dtype=dtype, silence_dtype_warnings=True)  # the same rounded weights for all three
    exact, stock = picture(torch.float32), picture(dtype)
    recording = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    with recording as profile, hrx.enable(simulator=device == "cpu") as switch:
        ours = picture(dtype)
    operations = [event.name for event in profile.events()]
    assert not switch.left
    assert switch.taken == operations.count("aten::scaled_dot_product_attention") > 2
    assert not [name for name in operations if "softmax" in name]
    assert relative_error(ours, exact) < 1.5 * relative_error(stock, exact)
