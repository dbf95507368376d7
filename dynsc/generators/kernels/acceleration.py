"""Compilation and gradient checkpointing of a transformer's repeated blocks."""

from collections.abc import Callable
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from dynsc.generators.architecture import can_save_attention

MIN_COMPILED_PARAMETERS = 50e6
"""A smaller model runs eagerly: compiling it would take longer than it saves."""
RECOMPILE_LIMIT = 256
"""Graphs per function. Each batch size and clip length has its own, and dynamo's limit is 8."""


def supports_bfloat16(device: torch.device) -> bool:
    """Whether `device` is a GPU with bfloat16 tensor cores: Ampere or later."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def should_compile(model: nn.Module) -> bool:
    parameters = list(model.parameters())
    is_large = sum(parameter.numel() for parameter in parameters) >= MIN_COMPILED_PARAMETERS
    return is_large and supports_bfloat16(parameters[0].device)


@cache
def compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Static shapes and no timing-based choice of reductions, so every process rounds identically."""
    compiled = torch.compile(function, dynamic=False, options={"deterministic": True})
    return torch._dynamo.config.patch(recompile_limit=RECOMPILE_LIMIT)(compiled)


def compile_blocks(model: nn.Module) -> None:
    """Compile the blocks of `model`, and of every policy that is later copied from it.

    The block is an argument of one compiled function, so all blocks and all adapters of one rank share a
    graph, which reads their current weights. `deepcopy` rebinds the method to the copy, whereas it discards
    the effect of `nn.Module.compile`.
    """
    for block in get_blocks(model):
        block.forward = MethodType(_run_compiled_block, block)


def enable_checkpointing(model: Any) -> None:
    """Recompute each block in the backward pass, except for its attention if the GPU can store the output."""
    block_count = len(get_blocks(model))
    # A trained weight also has a gradient and two moments.
    state_bytes = sum(weight.nbytes * (4 if weight.requires_grad else 1) for weight in model.parameters())

    def run_checkpointed(block: nn.Module, hidden_states: Tensor, *args: Any) -> Any:
        memory_bytes = _get_memory_bytes(hidden_states.device)
        save_attention = can_save_attention(block_count * hidden_states.nbytes, state_bytes, memory_bytes)
        if not _is_compiled(block):
            return _run_checkpoint(block, save_attention, hidden_states, *args)
        inputs = block, _require_grad(hidden_states), *args
        return compile_function(_run_checkpoint)(type(block).forward, save_attention, *inputs)

    model.enable_gradient_checkpointing(run_checkpointed)


def get_blocks(model: Any) -> nn.ModuleList:
    return getattr(model, "blocks", None) or model.transformer_blocks


def _get_memory_bytes(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def _is_compiled(block: nn.Module) -> bool:
    return getattr(block.forward, "__func__", None) is _run_compiled_block


def _require_grad(hidden_states: Tensor) -> Tensor:
    """The first block's input has no gradient, and would otherwise need a graph of its own."""
    return hidden_states if hidden_states.requires_grad else hidden_states.detach().requires_grad_()


def _run_compiled_block(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return compile_function(type(block).forward)(block, *args, **kwargs)


def _run_checkpoint(function: Callable[..., Any], save_attention: bool, *args: Any) -> Any:
    if save_attention:
        return checkpoint(function, *args, use_reentrant=False, context_fn=_create_attention_contexts)
    return checkpoint(function, *args, use_reentrant=False)


def _select_saved_operator(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    """Save the output of self-attention. Cross-attention has fewer keys than queries, and is cheap."""
    is_attention = any(name in str(operator) for name in ("scaled_dot_product", "flash_attn"))
    if is_attention and args[0].shape == args[1].shape:
        return CheckpointPolicy.MUST_SAVE
    return CheckpointPolicy.PREFER_RECOMPUTE


_create_attention_contexts = partial(create_selective_checkpoint_contexts, _select_saved_operator)
