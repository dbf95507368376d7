"""peft's LoRA layer, without its float32 copies of every input and output."""

from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor
from torch.nn import functional

ADAPTER_NAME = "default"


class LoraLinear(Linear):
    def forward(self, x: Tensor, *_: Any, **__: Any) -> Tensor:
        base: Any = self.base_layer
        down: Any = self.lora_A[ADAPTER_NAME].weight
        up = self.scaling[ADAPTER_NAME] * self.lora_B[ADAPTER_NAME].weight
        # Autocast does not cast the operands of in-place or custom operators.
        device_type = "cuda" if x.is_cuda else "cpu"
        is_autocast = torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if is_autocast else base.weight.dtype
        if dtype == torch.float32 and not torch.is_grad_enabled():
            # Only in float32: merging in bfloat16 would round a small adapter to zero.
            return functional.linear(x, base.weight.addmm(up, down), base.bias)
        rows = x.flatten(0, -2).to(dtype)
        matmul = _lora_matmul_operator if torch.compiler.is_compiling() else _compute_lora_matmul
        result = matmul(rows, base.weight.to(dtype), functional.linear(rows, down.to(dtype)), up.to(dtype))
        return (result if base.bias is None else result.add_(base.bias)).unflatten(0, x.shape[:-1])


def _compute_lora_matmul(rows: Tensor, weight: Tensor, low_rank: Tensor, up: Tensor) -> Tensor:
    """Return `rows @ weight.T + low_rank @ up.T`, summed before the first product is rounded.

    An adapter term below the result's precision is then preserved in expectation.
    """
    return functional.linear(low_rank, up).addmm_(rows, weight.T)


def _save_operands(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _compute_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
    """The base weight is frozen, and gets no gradient."""
    weight, low_rank, up = ctx.saved_tensors
    return gradient @ weight, None, gradient @ up, gradient.T @ low_rank


# A custom operator, because Inductor would otherwise split `addmm` and round its product before the sum.
_lora_matmul_operator = torch.library.custom_op("dynsc::lora_matmul", _compute_lora_matmul, mutates_args=())
_lora_matmul_operator.register_fake(_compute_lora_matmul)
_lora_matmul_operator.register_autograd(_compute_gradients, setup_context=_save_operands)
