"""The term `prompt_match`: the mean CLIP cosine similarity of the prompt and two frames per second."""

__lazy_modules__ = ["dynsc.utils.devices", "torch"]

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from importlib import import_module
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from dynsc.errors import DynscError, get_first_line
from dynsc.perception.backends import load_embedder
from dynsc.perception.backends.batching import SharedEmbedder
from dynsc.perception.backends.protocol import Detection
from dynsc.perception.presets import OPEN_CLIP_PREFIX
from dynsc.rewards.registry import RewardContext, Term, TermInput
from dynsc.utils.devices import resolve_device
from dynsc.utils.files import hash_file
from dynsc.video.clip import limit_frame_rate

FPS = 2
BATCH_FRAMES = 16


def create_terms(context: RewardContext) -> list[Term]:
    if context.clip is None:
        return []
    name = context.clip.removeprefix(OPEN_CLIP_PREFIX)
    image_embedder = SharedEmbedder(load_embedder(OPEN_CLIP_PREFIX + name, 0, context.device), batch_frames=0)
    architecture, _, weights = name.partition("/")
    embed_text = _load_text_encoder(architecture, weights, context.device)

    def compute_similarity(sample: TermInput) -> float:
        text_embedding, similarities = embed_text(sample.prompt), []
        for batch in batched(limit_frame_rate(sample.frames, FPS), BATCH_FRAMES):  # noqa: B911
            crops = [(frame.pixels, _create_center_crop(frame.pixels)) for frame in batch]
            similarities += list(image_embedder.embed(crops) @ text_embedding)
        return float(np.mean(similarities))

    identity = f"{architecture}/{hash_file(Path(weights))}" if Path(weights).is_file() else name
    return [Term("prompt_match", compute_similarity, needs_prompt=True, identity=identity)]


def _create_center_crop(pixels: np.ndarray) -> Detection:
    """Return the square that CLIP's preprocessing keeps."""
    height, width = pixels.shape[:2]
    side = min(height, width)
    left, top = (width - side) // 2, (height - side) // 2
    return Detection(np.array([left, top, left + side, top + side], float), "", 1, np.ones((side, side)))


def _load_text_encoder(
    architecture: str, weights: str, device_name: str
) -> Callable[[str | None], np.ndarray]:
    """Return a thread-safe, cached function from a prompt to its unit embedding."""
    open_clip = import_module("open_clip")
    device, executor = resolve_device(device_name), ThreadPoolExecutor(1, "dynsc-model")
    try:
        tokenize = open_clip.get_tokenizer(architecture)
    except (OSError, ImportError) as error:
        raise DynscError(f"can't load the tokenizer of {architecture}: {get_first_line(error)}") from error
    model = open_clip.create_model(architecture, pretrained=weights, require_pretrained=True)
    del model.visual
    model.eval().to(device)

    @torch.inference_mode()
    def encode_prompt(prompt: str | None) -> np.ndarray:
        return model.encode_text(tokenize([prompt]).to(device), normalize=True)[0].cpu().numpy()

    return lru_cache(256)(lambda prompt: executor.submit(encode_prompt, prompt).result())
