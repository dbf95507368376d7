"""Full-size models on meta tensors, and a count of the FLOPs and live bytes of whatever they run."""

import copy
import json
import shutil
import weakref
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from tests.support.pipelines import get_tiny_model_directory, load_tiny_generator

WAN_14B = {"num_layers": 40, "num_attention_heads": 40, "ffn_dim": 13824}
WAN_5B = {
    "num_layers": 30,
    "num_attention_heads": 24,
    "ffn_dim": 14336,
    "in_channels": 48,
    "out_channels": 48,
}
COGVIDEOX_5B = {"num_layers": 42, "num_attention_heads": 48, "use_rotary_positional_embeddings": True}
FULL_SIZE = {
    "wan": {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960},
    "wan-i2v": WAN_14B | {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120},
    "sana": {"mlp_ratio": 3.0},
    "sana-i2v": {"mlp_ratio": 3.0},
    "cogvideox": {},
    "cogvideox-i2v": COGVIDEOX_5B | {"in_channels": 32, "use_learned_positional_embeddings": True},
    "wan-ti2v": WAN_5B,
    "wan-ti2v-i2v": WAN_5B,
    "wan-a14b": WAN_14B,
    "wan-a14b-i2v": WAN_14B | {"in_channels": 36},
    "ltx2": {"rope_type": "split"},
    "hunyuan": {},
    "hunyuan-i2v": {},
    "cosmos-i2v": {"in_channels": 17, "num_attention_heads": 16, "extra_pos_embed_type": None}
    | {"use_crossattn_projection": True, "crossattn_proj_in_channels": 100352},
}
"""Where each real transformer differs from its class's defaults."""
FULL_SIZE_VAES = {
    "wan-ti2v": {"base_dim": 160, "decoder_base_dim": 256, "is_residual": True, "patch_size": 2}
    | {"z_dim": 48, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    | {"latents_mean": [0.0] * 48, "latents_std": [1.0] * 48},
    "ltx2": {"decoder_causal": False, "spatial_compression_ratio": 32, "temporal_compression_ratio": 8},
}
"""The other real VAEs have their classes' default sizes."""
T5_XXL = {
    "d_model": 4096,
    "d_ff": 10240,
    "num_layers": 24,
    "num_heads": 64,
    "feed_forward_proj": "gated-gelu",
}
GEMMA3_12B = {"model_type": "gemma3_text", "hidden_size": 3840, "intermediate_size": 15360} | {
    "num_hidden_layers": 48,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
}
QWEN_7B = {
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
}
QWEN_VISION = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
BYT5_SMALL = T5_XXL | {
    "model_type": "t5",
    "vocab_size": 384,
    "d_model": 1472,
    "d_ff": 3584,
    "num_layers": 12,
    "num_heads": 6,
}
TEXT_ENCODERS = {
    "wan": {"text_encoder": T5_XXL | {"model_type": "umt5", "vocab_size": 256384}},
    "sana": {"text_encoder": {"model_type": "gemma2"}},
    "cogvideox": {"text_encoder": T5_XXL | {"model_type": "t5"}},
    "ltx2": {"text_encoder": GEMMA3_12B, "connectors": {}},
    "hunyuan": {"text_encoder": QWEN_7B | {"model_type": "qwen2_5_vl_text"}, "text_encoder_2": BYT5_SMALL},
    "cosmos": {
        "text_encoder": {"model_type": "qwen2_5_vl", "text_config": QWEN_7B, "vision_config": QWEN_VISION}
    },
}
IMAGE_TOKEN_SHAPES = {"wan-i2v": (257, 1280), "hunyuan-i2v": (729, 1152)}
TEXT_SHAPES = {
    "wan": {"text": (512, 4096)},
    "sana": {"text": (300, 2304), "text_mask": (300,)},
    "cogvideox": {"text": (226, 4096)},
    "ltx2": {"text": (1024, 3840), "text_mask": (1024,)},
    "hunyuan": {"text": (1000, 3584), "text_mask": (1000,), "glyphs": (256, 1472), "glyph_mask": (256,)},
    "cosmos": {"text": (512, 100352)},
}


def save_configs(name, directory, **changes):
    """Write a full-size checkpoint without its weights."""
    shutil.copytree(
        get_tiny_model_directory(name),
        directory,
        ignore=shutil.ignore_patterns("*.safetensors"),
        dirs_exist_ok=True,
    )
    configs = TEXT_ENCODERS[name.partition("-")[0]] | {
        "vae": FULL_SIZE_VAES.get(name.removesuffix("-i2v"), {})
    }
    configs |= dict.fromkeys(("transformer", "transformer_2"), FULL_SIZE[name] | changes)
    for component, config in configs.items():
        if (directory / component).exists():
            (directory / component / "config.json").write_text(json.dumps(config))
    return directory


def load_on_meta(name, directory, dtype="bfloat16", **changes):
    generator = load_tiny_generator(name, save_configs(name, directory, **changes), "meta", dtype=dtype)
    with torch.device("meta"):
        model = generator.transformer_class(**FULL_SIZE[name] | changes).requires_grad_(False).eval()
        generator.vae.model = generator.vae.model_class.from_config(generator.vae.config).requires_grad_(
            False
        )
    float32_modules = set(model._keep_in_fp32_modules or ())  # as from_pretrained does
    for key, weight in model.named_parameters():
        if not float32_modules & set(key.split(".")):
            weight.data = weight.data.to(getattr(torch, dtype))
    with patch.object(generator.loader, "load_component", side_effect=lambda *_, **__: copy.deepcopy(model)):
        assert next(generator.transformer.parameters()).is_meta
    return generator


def create_meta_inputs(name, generator, shape):
    """Return x_t, t and conditioning, in the real encoders' sizes."""
    channels, *size = generator.geometry.get_latent_shape(shape)
    sizes = dict(TEXT_SHAPES[name.partition("-")[0]])
    if name in IMAGE_TOKEN_SHAPES:
        sizes["image"] = IMAGE_TOKEN_SHAPES[name]
    if name in ("wan-i2v", "wan-a14b-i2v"):
        sizes["first_frame"] = channels + 4, *size
    elif generator.needs_image:
        sizes["first_frame"] = channels, 1, *size[1:]
    with torch.device("meta"):
        conditioning = {key: torch.empty(1, *each) for key, each in sizes.items()}
        return torch.empty(1, channels, *size), torch.empty(1), conditioning


class CostTracer(TorchDispatchMode):
    """`peak` is the peak size in bytes of the live meta tensors created while it is active."""

    def __init__(self):
        super().__init__()
        self.flops = self.peak = self._bytes = 0
        self._alive = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten.copy_.default and args[1].is_meta and not args[0].is_meta:
            return args[0]  # a result leaves the device
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return 0
        if (
            func is torch.ops.aten.index.Tensor
            and args[0].is_meta
            and args[1][0] is not None
            and args[1][0].dtype == torch.bool
        ):
            return args[0][: len(args[0]) // 2].clone()  # a mask and its complement select all rows together
        result = func(*args, **kwargs)
        counted = torch.ops.aten.addmm if func is torch.ops.aten.addmm_.default else func.overloadpacket
        if counted in flop_registry:
            self.flops += flop_registry[counted](*args, **kwargs, out_val=result)
        known = {id(storage) for storage in _list_storages((args, kwargs))} | self._alive
        for storage in _list_storages(result):
            if id(storage) not in known:
                known.add(id(storage))
                self._alive.add(id(storage))
                self._bytes += storage.nbytes()
                weakref.finalize(storage, self._record_release, id(storage), storage.nbytes())
        self.peak = max(self.peak, self._bytes)
        return result

    def _record_release(self, key, size):
        self._alive.remove(key)
        self._bytes -= size


def _list_storages(tree):
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if torch.is_tensor(leaf) and leaf.is_meta]


@contextmanager
def trace_costs():
    """Use the GPU's fused attention kernel. On meta tensors torch would store the attention matrix.

    Meta tensors have no values, so any two differ and each reads as zeros.
    """

    tolist = torch.Tensor.tolist

    def run_fused_attention(query, key, value, **_):
        return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]

    with (
        patch("torch.nn.functional.scaled_dot_product_attention", run_fused_attention),
        patch("torch.equal", return_value=False),
        patch(
            "torch.Tensor.tolist", lambda tensor: [0.0] * len(tensor) if tensor.is_meta else tolist(tensor)
        ),
        CostTracer() as trace,
    ):
        yield trace
