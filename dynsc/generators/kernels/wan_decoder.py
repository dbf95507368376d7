"""Wan's VAE decoder on channels-last activations (B, T, H, W, C), with its pointwise operators fused.

diffusers' layers copy each activation three times, to cache, concatenate and pad it. The convolutions stay
outside the compiled functions, because Inductor converts a 3D convolution's operands to channels-first.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dynsc.generators.kernels.acceleration import compile_function, should_compile

HISTORY_FRAMES = 2
"""The earlier frames that a causal convolution reads. Before the first chunk they are zero."""


class ChunkDecoder:
    """Decodes one batch of clips in consecutive chunks, of which the first has one latent frame."""

    def __init__(self, vae: Any) -> None:
        self._vae, self._should_compile = vae, should_compile(vae.decoder)
        self._histories: dict[nn.Module, Tensor] = {}
        self._is_first_chunk = True

    def decode(self, latents: Tensor) -> Tensor:
        """Decode latents (B, C, T, H, W) to pixels (B, 3, T, H, W), nominally from -1 to 1."""
        decoder = self._vae.decoder
        x = self._convolve_causally(decoder.conv_in, self._vae.post_quant_conv(latents).movedim(1, -1))
        first, second = decoder.mid_block.resnets
        x = self._run_residual_block(first, x + decoder.conv_in.bias)
        x = decoder.mid_block.attentions[0](x.movedim(-1, 1)).movedim(1, -1).contiguous()
        x = self._run_residual_block(second, x)
        for stage in decoder.up_blocks:
            for block in stage.resnets:
                x = self._run_residual_block(block, x)
            for upsampler in stage.upsamplers or ():
                x = self._upsample(upsampler, x)
        x = self._convolve_causally(decoder.conv_out, x, decoder.norm_out)
        self._is_first_chunk = False
        return (x.float() + decoder.conv_out.bias).movedim(-1, 1)

    def _run_residual_block(self, block: Any, x: Tensor) -> Tensor:
        residual = self._convolve_causally(block.conv1, x, block.norm1)
        residual = self._convolve_causally(block.conv2, residual, block.norm2, input_bias=block.conv1.bias)
        if isinstance(block.conv_shortcut, nn.Conv3d):
            x = functional.linear(x, block.conv_shortcut.weight.flatten(1), block.conv_shortcut.bias)
        return self._run_fused(_add_residual, x, residual, block.conv2.bias)

    def _upsample(self, upsampler: Any, x: Tensor) -> Tensor:
        if upsampler.mode == "upsample3d" and not self._is_first_chunk:
            # The two halves of the output channels become consecutive frames.
            x = self._convolve_causally(upsampler.time_conv, x) + upsampler.time_conv.bias
            x = torch.stack(x.chunk(2, dim=-1), dim=2).flatten(1, 2)
        images = functional.interpolate(x.flatten(0, 1).movedim(-1, 1), scale_factor=2, mode="nearest-exact")
        return upsampler.resample[1](images).movedim(1, -1).contiguous().unflatten(0, (len(x), -1))

    def _convolve_causally(
        self, convolution: Any, x: Tensor, norm: Any = None, input_bias: Tensor | None = None
    ) -> Tensor:
        """Return the output without its bias, which the caller adds in the next fused operator."""
        history = self._histories.pop(convolution, None)
        if history is None:
            history = x.new_zeros(len(x), HISTORY_FRAMES, *x.shape[2:])
        if norm is None:
            frames = torch.cat([history, x], dim=1)
        else:
            frames = self._run_fused(_append_activation, history, x, input_bias, norm.gamma.flatten())
        self._histories[convolution] = frames[:, -HISTORY_FRAMES:].clone(
            memory_format=torch.contiguous_format
        )
        padding = (0, *(size // 2 for size in convolution.kernel_size[1:]))
        return functional.conv3d(frames.movedim(-1, 1), convolution.weight, padding=padding).movedim(1, -1)

    def _run_fused(self, function: Callable[..., Tensor], *args: Tensor | None) -> Tensor:
        """The first chunk runs eagerly: its shapes differ, and would double the compilation time."""
        is_compiled = self._should_compile and not self._is_first_chunk
        return (compile_function(function) if is_compiled else function)(*args)


def _append_activation(history: Tensor, x: Tensor, bias: Tensor | None, gamma: Tensor) -> Tensor:
    """Append to `history` the SiLU of Wan's RMS norm of `x + bias`, which is computed in float32."""
    features = x.float() if bias is None else x.float() + bias
    normalized = functional.normalize(features, dim=-1) * (len(gamma) ** 0.5 * gamma.float())
    return torch.cat([history, functional.silu(normalized).type_as(x)], dim=1)


def _add_residual(x: Tensor, residual: Tensor, bias: Tensor) -> Tensor:
    return (x.float() + residual + bias).type_as(x)
