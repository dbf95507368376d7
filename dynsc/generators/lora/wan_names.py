"""Wan's native layer names, which ComfyUI and most Wan trainers use instead of diffusers'."""

import re
from collections.abc import Sequence

import torch
from diffusers.loaders import WanLoraLoaderMixin

PREFIX = "diffusion_model."
MODULATION = "scale_shift_table"
NATIVE_PATTERN = re.compile(r"blocks\.\d+\.(self_attn\.|cross_attn\.|ffn\.\d)")
FLATTENED_PATTERN = re.compile(r"^lora_unet_blocks_(\d+)_(self_attn|cross_attn|ffn)_")
"""kohya's trainers write each dot as an underscore."""
BLOCK_PATTERN = re.compile(r"(blocks\.\d+\.)(.+)")
BLOCK_LAYER_NAMES = {
    f"{attention}.{projection}": f"{native_attention}.{native_projection}"
    for attention, native_attention in (("attn1", "self_attn"), ("attn2", "cross_attn"))
    for projection, native_projection in (("to_q", "q"), ("to_k", "k"), ("to_v", "v"), ("to_out.0", "o"))
} | {
    "attn2.add_k_proj": "cross_attn.k_img",
    "attn2.add_v_proj": "cross_attn.v_img",
    "ffn.net.0.proj": "ffn.0",
    "ffn.net.2": "ffn.2",
    "attn1.norm_q": "self_attn.norm_q",
    "attn1.norm_k": "self_attn.norm_k",
    "attn2.norm_q": "cross_attn.norm_q",
    "attn2.norm_k": "cross_attn.norm_k",
    "attn2.norm_added_k": "cross_attn.norm_k_img",
    "norm2": "norm3",
    MODULATION: "modulation",
}
TOP_LEVEL_LAYER_NAMES = {
    "condition_embedder.text_embedder.linear_1": "text_embedding.0",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "condition_embedder.time_embedder.linear_1": "time_embedding.0",
    "condition_embedder.time_embedder.linear_2": "time_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.image_embedder.ff.net.0.proj": "img_emb.proj.1",
    "condition_embedder.image_embedder.ff.net.2": "img_emb.proj.3",
    "proj_out": "head.head",
    "condition_embedder.image_embedder.norm1": "img_emb.proj.0",
    "condition_embedder.image_embedder.norm2": "img_emb.proj.4",
    "patch_embedding": "patch_embedding",
    MODULATION: "head.modulation",
}


def convert_layer_names(layers: Sequence[str]) -> dict[str, str]:
    """Map each of a LoRA's layer names to diffusers' name. Names that are not native are unchanged."""
    dotted = [FLATTENED_PATTERN.sub(r"blocks.\1.\2.", layer) for layer in layers]
    if not any(map(NATIVE_PATTERN.match, dotted)):
        return {layer: layer for layer in layers}
    # The converter can drop a tensor silently, so it converts numbered markers, which are then counted.
    markers = {
        f"{PREFIX}{layer}.lora_{side}.weight": torch.tensor(index)
        for index, layer in enumerate(dotted)
        for side in "AB"
    }
    try:
        converted = WanLoraLoaderMixin.lora_state_dict(markers)
    except (KeyError, ValueError) as error:
        raise ValueError(f"some of its layers are not Wan's ({str(error)[:200]})") from error
    names = {
        layers[int(marker)]: key.removeprefix("transformer.").partition(".lora_")[0]
        for key, marker in converted.items()
    }
    if dropped := set(layers) - names.keys():
        raise ValueError(f"diffusers' converter drops its layer {min(dropped)}")
    return names


def get_native_name(layer: str) -> str:
    """Convert diffusers' name of a layer or modulation table to the native name."""
    block = BLOCK_PATTERN.fullmatch(layer)
    return block[1] + BLOCK_LAYER_NAMES[block[2]] if block else TOP_LEVEL_LAYER_NAMES[layer]


def get_diffusers_name(layer: str) -> str:
    """Invert `get_native_name`. A name that is not native is returned unchanged."""
    block = BLOCK_PATTERN.fullmatch(FLATTENED_PATTERN.sub(r"blocks.\1.\2.", layer))
    prefix, name, names = (
        (block[1], block[2], BLOCK_LAYER_NAMES) if block else ("", layer, TOP_LEVEL_LAYER_NAMES)
    )
    return prefix + next((key for key, native in names.items() if native == name), name)
