"""Each GPU optimization for Wan-2.1-1.3B beside its alternatives, with random weights.

python -m benchmarks.wan_kernels [attention] [transformer] [decoder]
"""

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from torch import nn

from benchmarks.random_models import create_full_size_wan
from benchmarks.wan_gpu import REPEATS, SHAPE, measure_cost
from dynsc.config.model import AdapterConfig
from dynsc.generators import vaes
from dynsc.generators.families.wan import TEXT_TOKENS, Wan
from dynsc.generators.kernels import acceleration, wan_decoder
from dynsc.generators.lora.adapters import create_lora_policy

BACKENDS = ("native", "_native_cudnn", "_native_flash", "_native_efficient")
"""diffusers' exact attention backends that need no further package."""

Variants = dict[str, Callable[[], object]]


def create_attention_variants(wan: Wan) -> Variants:
    """One block's self-attention."""
    config, token_count = wan.transformer.config, wan.geometry.count_tokens(SHAPE)
    size = (1, token_count, config.num_attention_heads, config.attention_head_dim)
    inputs = [torch.randn(size, device=wan.device).bfloat16().requires_grad_() for _ in range(3)]

    def run_attention(backend: str) -> torch.Tensor:
        return dispatch_attention_fn(*inputs, backend=backend)

    def run_attention_backward(backend: str) -> object:
        return torch.autograd.grad(run_attention(backend), inputs, inputs[0])

    forwards = {
        f"{backend}, forward": partial(torch.no_grad()(run_attention), backend) for backend in BACKENDS
    }
    return forwards | {
        f"{backend}, with backward": partial(run_attention_backward, backend) for backend in BACKENDS
    }


def create_transformer_variants(wan: Wan) -> Variants:
    latents = torch.randn(1, *wan.geometry.get_latent_shape(SHAPE), device=wan.device)
    text = torch.randn(1, TEXT_TOKENS, wan.transformer.config.text_dim, device=wan.device)

    def create_policy(*, eager: bool = False, stock_attention: bool = False) -> nn.Module:
        policy = create_lora_policy(wan.transformer, AdapterConfig())
        if eager:
            for block in policy.blocks:
                vars(block).pop("forward", None)
        if stock_attention:
            policy.set_attn_processor(WanAttnProcessor())
        acceleration.enable_checkpointing(policy)
        return policy

    def run_forward(policy: nn.Module) -> torch.Tensor:
        return wan.predict(policy, latents, latents.new_full([1], 0.8), {"text": text})

    def run_backward(policy: nn.Module, save_attention: bool) -> None:
        with patch.object(acceleration, "can_save_attention", return_value=save_attention):
            run_forward(policy).square().mean().backward()

    eager, compiled = create_policy(eager=True), create_policy()
    policies = {
        "eager, diffusers' attention processor": create_policy(eager=True, stock_attention=True),
        "eager": eager,
        "compiled, diffusers' attention processor": create_policy(stock_attention=True),
        "compiled": compiled,
        "compiled, no adapter": wan.transformer,
    }
    forwards = {
        f"forward: {name}": partial(torch.no_grad()(run_forward), each) for name, each in policies.items()
    }
    return forwards | {
        "with backward: eager, attention recomputed": partial(run_backward, eager, False),
        "with backward: compiled, attention recomputed": partial(run_backward, compiled, False),
        "with backward: compiled, attention saved": partial(run_backward, compiled, True),
    }


def create_decoder_variants(wan: Wan) -> Variants:
    latents = torch.randn(1, *wan.geometry.get_latent_shape(SHAPE), device=wan.device)

    def decode_without(module: object, predicate: str) -> torch.Tensor:
        with patch.object(module, predicate, return_value=False):
            return wan.decode(latents)

    return {
        "float32": partial(decode_without, vaes, "supports_bfloat16"),
        "bfloat16, channels last": partial(decode_without, wan_decoder, "should_compile"),
        "bfloat16, channels last, compiled": partial(wan.decode, latents),
    }


SECTIONS = {
    "attention": create_attention_variants,
    "transformer": create_transformer_variants,
    "decoder": create_decoder_variants,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sections", nargs="*", choices=list(SECTIONS))
    sections = parser.parse_args().sections or SECTIONS
    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    print(f"{torch.cuda.get_device_name()}, with torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as model_directory:
        wan = create_full_size_wan(Path(model_directory))
        for section in sections:
            print(f"\n{section:50}{'seconds':>10}{'peak GiB':>10}")
            for name, variant in SECTIONS[section](wan).items():
                seconds, peak = measure_cost(variant, wan.device, REPEATS)
                print(f"{name:50}{seconds:10.4f}{peak:10.1f}", flush=True)


if __name__ == "__main__":
    main()
