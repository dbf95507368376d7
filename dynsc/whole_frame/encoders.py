"""The networks of the whole-frame measures. They run in float32, since similarities differ by about 1e-3.

`preprocess_frame` maps RGB uint8 (H, W, 3) to a small normalized tensor (3, h, w) on the CPU.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForVideoClassification,
    AutoTokenizer,
    CLIPModel,
)

from dynsc.errors import DynscError
from dynsc.perception.backends.network import get_normalization, load_pretrained
from dynsc.utils.devices import resolve_device

DINO_SIDE = 224


class DinoEncoder:
    """The class token of a DINO or DINOv2 transformer, for the uncropped frame."""

    def __init__(self, name: str, device: str) -> None:
        model_type = AutoConfig.from_pretrained(name).model_type
        is_vit = model_type == "vit"  # the class of the original DINO, whose checkpoints have no pooler
        if not (is_vit or model_type.startswith("dino")):
            raise DynscError(f"the subject model '{name}' must be a DINO transformer, got '{model_type}'")
        self._device = resolve_device(device)
        model = load_pretrained(AutoModel, name, **({"add_pooling_layer": False} if is_vit else {}))
        self._model = model.eval().to(self._device)
        self._options = {"interpolate_pos_encoding": True} if is_vit else {}
        normalization = get_normalization(AutoImageProcessor.from_pretrained(name))
        self._mean, self._std = (torch.tensor(values).view(3, 1, 1) for values in normalization)

    def preprocess_frame(self, pixels: np.ndarray) -> Tensor:
        size = [DINO_SIDE * side // min(pixels.shape[:2]) for side in pixels.shape[:2]]
        image = torch.tensor(np.ascontiguousarray(pixels)).permute(2, 0, 1)[None] / 255
        # VBench resizes without antialiasing.
        return (functional.interpolate(image, size, mode="bilinear")[0] - self._mean) / self._std

    @torch.inference_mode()
    def embed_images(self, images: list[Tensor]) -> np.ndarray:
        """Return unit vectors (N, D)."""
        output = self._model(torch.stack(images).to(self._device), **self._options)
        return functional.normalize(output.last_hidden_state[:, 0]).cpu().numpy()


class ClipEncoder:
    """CLIP's embeddings of a frame's center crop, and of a prompt."""

    def __init__(self, name: str, device: str) -> None:
        self._device = resolve_device(device)
        self._model = load_pretrained(CLIPModel, name).eval().to(self._device)
        self._processor = AutoImageProcessor.from_pretrained(name)
        self._tokenizer = AutoTokenizer.from_pretrained(name)

    def preprocess_frame(self, pixels: np.ndarray) -> Tensor:
        return self._processor(pixels.copy(), return_tensors="pt").pixel_values[0]

    @torch.inference_mode()
    def embed_images(self, images: list[Tensor]) -> np.ndarray:
        """Return unit vectors (N, D)."""
        output = self._model.get_image_features(torch.stack(images).to(self._device))
        return functional.normalize(output.pooler_output).cpu().numpy()

    @torch.inference_mode()
    def embed_text(self, text: str) -> np.ndarray:
        """Return a unit vector (D,). Text beyond the model's context length is truncated."""
        max_length = self._model.config.text_config.max_position_embeddings
        tokens = self._tokenizer([text], truncation=True, max_length=max_length, return_tensors="pt")
        output = self._model.get_text_features(tokens.input_ids.to(self._device))
        return functional.normalize(output.pooler_output)[0].cpu().numpy()


class VideoClassifier:
    """A classifier of clips of `clip_length` frames."""

    def __init__(self, name: str, device: str) -> None:
        self._device = resolve_device(device)
        self._model = load_pretrained(AutoModelForVideoClassification, name).eval().to(self._device)
        self._head, self._model.classifier = self._model.classifier, nn.Identity()
        self._processor = AutoImageProcessor.from_pretrained(name)
        self.clip_length: int = self._model.config.num_frames

    def preprocess_frame(self, pixels: np.ndarray) -> Tensor:
        return self._processor([pixels.copy()], return_tensors="pt").pixel_values[0, 0]

    @torch.inference_mode()
    def classify_clip(self, images: list[Tensor]) -> tuple[np.ndarray, np.ndarray]:
        """Return the input (D,) of the classification head, and its logits (classes,)."""
        embedding = self._model(torch.stack(images)[None].to(self._device)).logits[0]
        return embedding.cpu().numpy(), self._head(embedding).cpu().numpy()
