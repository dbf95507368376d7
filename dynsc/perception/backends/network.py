"""Loading and inference of a vision network: reduced precision, channels last and folded batch norms."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from dynsc.errors import DynscError
from dynsc.utils.devices import resolve_device
from dynsc.utils.hashing import hash_tensors


class Network:
    """A model in evaluation mode, with its input normalization: `mean` and `std` for pixels in [0, 1]."""

    def __init__(self, model: nn.Module, mean: Sequence[float], std: Sequence[float], device: str) -> None:
        self.device = resolve_device(device)
        self._dtype = select_dtype(self.device)
        self.identity = identify_weights(model, self._dtype)
        _fold_batch_norms(model)
        self._model = model.eval().to(self.device, self._dtype)
        self._mean, self._std = (
            255 * torch.tensor(values, device=self.device).view(3, 1, 1) for values in (mean, std)
        )

    def upload_images(self, images: np.ndarray) -> Tensor:
        """Convert RGB uint8 (N, H, W, 3) to (N, 3, H, W) on the device."""
        return torch.tensor(np.ascontiguousarray(images), device=self.device).permute(0, 3, 1, 2)

    def preprocess_images(self, pixels: Tensor, size: tuple[int, int]) -> Tensor:
        """Resize (N, 3, H, W) to `size` (height, width) and normalize it."""
        return (resize_images(pixels, size) - self._mean) / self._std

    @torch.inference_mode()
    def __call__(self, inputs: Tensor) -> Any:
        return self._model(inputs.to(self._dtype, memory_format=torch.channels_last))


def select_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 where the hardware supports it. Casting the weights is faster than autocast."""
    return torch.bfloat16 if device.type == "cuda" or torch.cpu._is_avx512_bf16_supported() else torch.float32


def identify_weights(model: nn.Module, dtype: torch.dtype) -> str:
    """Return a content hash, which changes with the hub revision and not with the file's location."""
    return f"{hash_tensors(model.state_dict().items())} {dtype}"


def resize_images(images: Tensor, size: tuple[int, int]) -> Tensor:
    return functional.interpolate(images.float(), size, mode="bilinear", antialias=True)


def load_pretrained(model_class: Any, name: str, **options: Any) -> Any:
    """Load a transformers model in float32. Missing weights are an error, not randomly initialized."""
    model, loading_info = model_class.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, **options
    )
    if loading_info["missing_keys"]:
        raise DynscError(f"can't load '{name}': it has no weights for {min(loading_info['missing_keys'])}")
    return model


def get_normalization(processor: Any) -> tuple[Sequence[float], Sequence[float]]:
    """Return the mean and the standard deviation of a transformers image processor."""
    if timm_config := getattr(processor, "data_config", None):
        return timm_config["mean"], timm_config["std"]
    return (processor.image_mean, processor.image_std) if processor.do_normalize else ((0, 0, 0), (1, 1, 1))


@torch.no_grad()
def _fold_batch_norms(model: nn.Module) -> None:
    """Fold each frozen batch norm into the preceding convolution, which saves two passes over memory."""
    for parent in list(model.modules()):
        for (_, conv), (name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and type(norm).__name__.endswith("FrozenBatchNorm2d"):
                # The norm is affine per channel, so its outputs at 0 and 1 give its shift and scale.
                shift, at_one = (
                    norm(torch.full((1, conv.out_channels, 1, 1), x)).flatten() for x in (0.0, 1.0)
                )
                scale = at_one - shift
                conv.weight *= scale.view(-1, 1, 1, 1)
                conv.bias = nn.Parameter(shift if conv.bias is None else shift + conv.bias * scale)
                setattr(parent, name, nn.Identity())
