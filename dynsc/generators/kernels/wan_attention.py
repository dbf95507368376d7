"""Wan's attention with fewer memory passes than diffusers' processor, and the same result."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor

from dynsc.errors import DynscError

TEXT_TOKENS = 512
MAX_UNFUSED_KEYS = 256
"""Up to this key count, matrix products are faster on a CPU than its fused kernel, mainly in backward."""


class WanAttention:
    """A diffusers attention processor. Tensors are (B, tokens, heads, width) between the projections."""

    _attention_backend: str | None = None
    """Set by diffusers' `set_attention_backend`. None selects DIFFUSERS_ATTN_BACKEND, or else torch's."""
    _parallel_config: Any = None
    """diffusers' `ParallelConfig`, under context parallelism. Only self-attention spans the ranks."""

    def __call__(
        self,
        layer: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None,
        mask: None,
        rotary_embedding: tuple[Tensor, Tensor] | None,
    ) -> Tensor:
        def split_heads(features: Tensor) -> Tensor:
            return features.unflatten(2, (layer.heads, -1))

        key_states = hidden_states if encoder_hidden_states is None else encoder_hidden_states
        if layer.add_k_proj is not None:
            image_states, key_states = key_states[:, :-TEXT_TOKENS], key_states[:, -TEXT_TOKENS:]
        query, key = (
            split_heads(layer.norm_q(layer.to_q(hidden_states))),
            split_heads(layer.norm_k(layer.to_k(key_states))),
        )
        if rotary_embedding:
            rotate_features = _create_rotation(*rotary_embedding)
            query, key = rotate_features(query), rotate_features(key)
        parallel_config = self._parallel_config if encoder_hidden_states is None else None
        value = split_heads(layer.to_v(key_states))
        result = _compute_attention(query, key, value, self._attention_backend, parallel_config)
        if layer.add_k_proj is not None:
            key = split_heads(layer.norm_added_k(layer.add_k_proj(image_states)))
            result = result + _compute_attention(
                query, key, split_heads(layer.add_v_proj(image_states)), self._attention_backend
            )
        return layer.to_out[0](result.flatten(2))


def _create_rotation(cos: Tensor, sin: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function that rotates each pair of features by its angle, which `cos` and `sin` hold twice."""
    cos, sin = cos[..., ::2].float(), sin[..., ::2].float()
    # The compiler fuses real arithmetic, but not complex.
    angles = None if torch.compiler.is_compiling() else torch.complex(cos, sin)

    def rotate_features(features: Tensor) -> Tensor:
        pairs = features.float().unflatten(-1, (-1, 2))
        if angles is None:
            x, y = pairs.unbind(-1)
            rotated = torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)
        else:
            rotated = torch.view_as_real(torch.view_as_complex(pairs) * angles)
        return rotated.flatten(-2).type_as(features)

    return rotate_features


def _compute_attention(
    query: Tensor, key: Tensor, value: Tensor, backend: str | None, parallel_config: Any = None
) -> Tensor:
    if parallel_config is None and query.is_cpu and key.shape[1] <= MAX_UNFUSED_KEYS:
        query, key, value = (each.transpose(1, 2) for each in (query, key, value))
        return ((query @ key.mT).mul_(key.shape[3] ** -0.5).softmax(-1) @ value).transpose(1, 2)
    # Under autocast the norms return float32, which only torch's own backend would cast.
    result = dispatch_attention_fn(
        query.type_as(value), key.type_as(value), value, backend=backend, parallel_config=parallel_config
    )
    if not result.requires_grad and any(each.requires_grad for each in (query, key, value)):
        raise DynscError(
            "the attention backend has no backward pass, so the gradients would be wrong: "
            "set DIFFUSERS_ATTN_BACKEND to an inference-only backend for `dynsc worker` and `generate` only"
        )
    return result
