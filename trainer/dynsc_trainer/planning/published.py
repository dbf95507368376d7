"""The architectures of the shipped recipes' models, so that planning them needs no network."""

__lazy_modules__ = ["dynsc.generators.families.registry", "torch"]

from dataclasses import replace
from pathlib import Path

import torch

from dynsc.config.model import ModelConfig
from dynsc.generators import architecture as known
from dynsc.generators.architecture import Architecture, Geometry
from dynsc.generators.families.registry import load_generator

WAN = Architecture(
    geometry=Geometry(family="Wan", max_positions=1024),
    block=known.WAN_BLOCK,
    vae=known.WAN_VAE,
    layers=30,
    width=1536,
    ffn_width=8960,
    text_tokens=512,
    parameters=1.419e9,
    text_encoder_parameters=5.68e9,
)
SANA = Architecture(
    geometry=Geometry(family="SANA-Video", size_step=32, max_positions=1024),
    block=known.SANA_BLOCK,
    vae=known.WAN_VAE,
    layers=20,
    width=2240,
    ffn_width=6720,
    text_tokens=300,
    parameters=2.057e9,
    text_encoder_parameters=2.61e9,
)
COGVIDEOX_IMAGE = Architecture(
    geometry=Geometry(family="CogVideoX", frame_step=8, fixed_shape=(49, 480, 720)),
    block=known.COGVIDEOX_BLOCK,
    vae=known.COGVIDEOX_VAE,
    layers=42,
    width=3072,
    ffn_width=12288,
    text_tokens=226,
    parameters=5.570e9,
    text_encoder_parameters=4.76e9,
    needs_image=True,
)
WAN_14B = replace(WAN, block=known.WAN_14B_BLOCK, layers=40, width=5120, ffn_width=13824, parameters=14.288e9)
WAN_A14B = replace(WAN_14B, parameters=2 * WAN_14B.parameters, expert_count=2)
WAN_TI2V = replace(
    WAN,
    geometry=replace(WAN.geometry, channels=48, space_factor=16, size_step=32),
    vae=known.WAN22_VAE,
    width=3072,
    ffn_width=14336,
    parameters=5.000e9,
)
LTX2 = Architecture(
    geometry=Geometry(
        family="LTX-2",
        channels=128,
        time_factor=8,
        space_factor=32,
        patch=1,
        frame_step=8,
        size_step=32,
        fixed_fps=24,
    ),
    block=known.LTX2_BLOCK,
    vae=known.LTX2_VAE,
    layers=48,
    width=4096,
    ffn_width=16384,
    text_tokens=1024,
    parameters=18.876e9,
    text_encoder_parameters=13.2e9,
)
HUNYUAN = Architecture(
    geometry=Geometry(family="HunyuanVideo 1.5", channels=32, space_factor=16, patch=1),
    block=known.HUNYUAN_BLOCK,
    vae=known.HUNYUAN_VAE,
    layers=54,
    width=2048,
    ffn_width=8192,
    text_tokens=1257,
    parameters=8.327e9,
    text_encoder_parameters=7.29e9,
)
COSMOS = Architecture(
    geometry=Geometry(family="Cosmos-Predict2.5", max_positions=120),
    block=known.COSMOS_BLOCK,
    vae=known.WAN_VAE,
    layers=28,
    width=2048,
    ffn_width=8192,
    text_tokens=512,
    parameters=2.059e9,
    text_encoder_parameters=8.29e9,
    needs_image=True,
)
PUBLISHED = {
    ("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", None): WAN,
    ("Efficient-Large-Model/SANA-Video_2B_480p_diffusers", None): SANA,
    ("Efficient-Large-Model/SANA-Video_2B_480p_diffusers", "SanaImageToVideoPipeline"): replace(
        SANA, block=known.SANA_IMAGE_BLOCK, needs_image=True
    ),
    ("zai-org/CogVideoX-5b-I2V", None): COGVIDEOX_IMAGE,
    ("Wan-AI/Wan2.1-T2V-14B-Diffusers", None): WAN_14B,
    ("Wan-AI/Wan2.2-TI2V-5B-Diffusers", None): WAN_TI2V,
    ("Wan-AI/Wan2.2-TI2V-5B-Diffusers", "WanImageToVideoPipeline"): replace(
        WAN_TI2V, block=known.WAN_TOKEN_TIMESTEP_BLOCK, needs_image=True
    ),
    ("Wan-AI/Wan2.2-T2V-A14B-Diffusers", None): WAN_A14B,
    ("Wan-AI/Wan2.2-I2V-A14B-Diffusers", None): replace(WAN_A14B, needs_image=True),
    ("Lightricks/LTX-2", None): LTX2,
    ("hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_t2v", None): HUNYUAN,
    ("hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_i2v", None): replace(
        HUNYUAN, text_tokens=1985, needs_image=True
    ),
    ("nvidia/Cosmos-Predict2.5-2B", None): COSMOS,
}
"""By `model.path` and `model.pipeline`."""


def get_architecture(config: ModelConfig) -> Architecture:
    """Return the published architecture, or else read it from the model's configs, which loads torch."""
    if (config.path, config.pipeline) in PUBLISHED and not Path(config.path).exists():
        return PUBLISHED[config.path, config.pipeline]
    return load_generator(config, torch.device("cpu")).architecture
