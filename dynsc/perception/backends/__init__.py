"""Detectors and embedders, loaded by name. A backend's libraries are imported on first use."""

__lazy_modules__ = [
    "dynsc.perception.backends.blobs",
    "dynsc.perception.backends.encoders",
    "dynsc.perception.backends.hub_detector",
    "dynsc.perception.backends.outline",
]

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from dynsc.errors import DynscError, get_first_line
from dynsc.perception.backends.blobs import BlobDetector
from dynsc.perception.backends.encoders import load_hub_encoder, load_open_clip_encoder
from dynsc.perception.backends.hub_detector import HubDetector
from dynsc.perception.backends.outline import OutlineEmbedder
from dynsc.perception.backends.protocol import Detector, Embedder
from dynsc.perception.presets import OPEN_CLIP_PREFIX, YOLO_PREFIX

EXTRAS_BY_MODULE = {"ultralytics": "yolo", "open_clip": "clip"}


def load_detector(name: str, frame_pixels: int, min_confidence: float, device: str) -> Detector:
    """Load `blobs`, `yolo:WEIGHTS`, or a transformers detector by hub name or directory.

    Args:
        frame_pixels: The input size of a transformers detector that has no fixed one.
        min_confidence: Detections below it are dropped.
    """
    if name == "blobs":
        return BlobDetector()
    with translate_load_errors(name):
        if name.startswith(YOLO_PREFIX):
            yolo = import_module("dynsc.perception.backends.yolo")  # it imports an optional extra
            return yolo.YoloDetector(name.removeprefix(YOLO_PREFIX), min_confidence, device)
        return HubDetector(name, frame_pixels, min_confidence, device)


def load_embedder(name: str, crop_side: int, device: str) -> Embedder:
    """Load `outline`, `open_clip:ARCHITECTURE/WEIGHTS`, or a transformers encoder by hub name or directory.

    Args:
        crop_side: The input size of a transformers encoder, in pixels.
    """
    if name == "outline":
        return OutlineEmbedder()
    with translate_load_errors(name):
        if name.startswith(OPEN_CLIP_PREFIX):
            return load_open_clip_encoder(name.removeprefix(OPEN_CLIP_PREFIX), device)
        return load_hub_encoder(name, crop_side, device)


@contextmanager
def translate_load_errors(model_name: str) -> Iterator[None]:
    """Raise any exception as a `DynscError` that names the model, and the missing extra if there is one."""
    try:
        yield
    except DynscError:
        raise
    except Exception as error:  # each library has its own exception types for missing or invalid weights
        missing_module = error.name if isinstance(error, ModuleNotFoundError) else None
        extra = EXTRAS_BY_MODULE.get(missing_module or "")
        cause = (
            f"it needs dynsc's '{extra}' extra: pip install '.[{extra}]'" if extra else get_first_line(error)
        )
        raise DynscError(f"can't load '{model_name}': {cause}") from error
