"""Subject embeddings from a transformers or open_clip image encoder."""

__lazy_modules__ = ["transformers"]

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoImageProcessor, AutoModel

from dynsc.errors import DynscError
from dynsc.perception.backends.network import Network, get_normalization, load_pretrained, resize_images
from dynsc.perception.backends.protocol import Detection
from dynsc.perception.trajectory import normalize_embeddings

CROPS_PER_BATCH = 32


class CropEmbedder:
    """Embeds each detection's crop, with the pixels outside its mask set to the normalization's mean."""

    def __init__(
        self, network: Network, input_size: tuple[int, int], get_features: Callable[[Any], Tensor]
    ) -> None:
        self._network, self._input_size, self._get_features = network, input_size, get_features
        self.identity = network.identity

    def embed(self, subjects: Sequence[tuple[np.ndarray, Detection]]) -> np.ndarray:
        network = self._network
        frames = {id(frame): frame for frame, _ in subjects}
        device_frames = {key: network.upload_images(frame[None]) for key, frame in frames.items()}
        crops = []
        for frame, detection in subjects:
            mask = torch.from_numpy(detection.estimate_mask())[None, None].to(network.device)
            pixels = device_frames[id(frame)][(..., *detection.window)]
            crop = network.preprocess_images(pixels, self._input_size)
            crops.append(crop * resize_images(mask, self._input_size))
        batches = torch.cat(crops).split(CROPS_PER_BATCH)
        features = [self._get_features(network(batch)).flatten(1) for batch in batches]
        return normalize_embeddings(torch.cat(features).float().cpu().numpy())


class TransformerEmbedder(CropEmbedder):
    """A vision transformer, which also returns the patch tokens of whole frames."""

    def __init__(self, network: Network, crop_side: int, patch_size: int) -> None:
        super().__init__(network, (crop_side, crop_side), _get_pooled_output)
        self._patch_size = patch_size

    def embed_patches(self, frames: np.ndarray, grid: tuple[int, int]) -> np.ndarray:
        (rows, columns), network = grid, self._network
        input_size = (rows * self._patch_size, columns * self._patch_size)
        inputs = network.preprocess_images(network.upload_images(frames), input_size)
        return network(inputs).last_hidden_state[:, -rows * columns :].float().cpu().numpy()


def _get_pooled_output(output: Any) -> Tensor:
    return output.pooler_output


def load_hub_encoder(name: str, crop_side: int, device: str) -> CropEmbedder:
    model = load_pretrained(AutoModel, name)
    network = Network(model, *get_normalization(AutoImageProcessor.from_pretrained(name)), device)
    if model.config.model_type.startswith("dino") and hasattr(model.config, "patch_size"):
        return TransformerEmbedder(network, crop_side, model.config.patch_size)  # accepts any image size
    return CropEmbedder(network, (crop_side, crop_side), _get_pooled_output)


def load_open_clip_encoder(name: str, device: str) -> CropEmbedder:
    """`name` is ARCHITECTURE/WEIGHTS, where WEIGHTS is one of open_clip's tags or a file."""
    open_clip = import_module("open_clip")
    architecture, _, weights = name.partition("/")
    if not weights:
        raise DynscError(
            "name an open_clip embedder with its weights, as in open_clip:ViT-B-32-quickgelu/openai"
        )
    # open_clip only warns about this mismatch, and then uses the wrong activation.
    needs_quick_gelu = open_clip.get_pretrained_cfg(architecture, weights).get("quick_gelu")
    if needs_quick_gelu and "quickgelu" not in architecture:
        raise DynscError(f"the '{weights}' weights need the architecture {architecture}-quickgelu")
    visual = open_clip.create_model(architecture, pretrained=weights, require_pretrained=True).visual
    config = visual.preprocess_cfg
    height, width = config["size"] if isinstance(config["size"], Sequence) else (config["size"],) * 2
    network = Network(visual, config["mean"], config["std"], device)
    return CropEmbedder(network, (height, width), lambda features: features)
