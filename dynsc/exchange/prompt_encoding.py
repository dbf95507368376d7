"""Encoding prompts and their images into conditioning artifacts."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from dynsc.config.model import ClipShape, ModelConfig
from dynsc.exchange.artifacts import ArtifactStore
from dynsc.exchange.messages import EncodeImagesTask, EncodePromptsTask, EncodeResult
from dynsc.generators.protocol import Generator
from dynsc.prompts import Prompt, read_image


def run_encode_task(
    generator: Generator, artifacts: ArtifactStore, task: EncodePromptsTask | EncodeImagesTask
) -> EncodeResult:
    if isinstance(task, EncodePromptsTask):
        encoded = generator.encode_prompts(task.prompts)
    else:
        images = (artifacts.load_tensors(name)["pixels"] for name in task.images)
        encoded = generator.encode_images(images, task.shape)
    return EncodeResult(conditioning=tuple(map(artifacts.save_tensors, encoded)))


def store_images(prompts: Sequence[Prompt], shape: ClipShape, artifacts: ArtifactStore) -> list[str]:
    """Store each distinct image of `prompts`, resized to `shape`, and return the artifact names."""
    frames = (read_image(image, shape.height, shape.width) for image in _list_unique_images(prompts))
    return [artifacts.save_tensors({"pixels": torch.from_numpy(pixels)}) for pixels in frames]


def _list_unique_images(prompts: Sequence[Prompt]) -> list[Path]:
    return list(dict.fromkeys(prompt.image for prompt in prompts if prompt.image))


class EncodedPrompts:
    """Encodes all prompts to disk at once, so that each encoder loads once and memory stays bounded."""

    def __init__(
        self,
        prompts: Sequence[Prompt],
        images: Sequence[str],
        model: ModelConfig,
        shape: ClipShape,
        run_task: Callable[[EncodePromptsTask | EncodeImagesTask], EncodeResult],
    ) -> None:
        """`images` is the result of `store_images`. `run_task` runs a task locally or on a worker."""
        texts = tuple(dict.fromkeys([*(prompt.text for prompt in prompts), model.negative_prompt]))
        encoded = run_task(EncodePromptsTask(model=model, prompts=texts))
        self.artifacts: dict[str | Path, str] = dict(zip(texts, encoded.conditioning, strict=True))
        if images:
            encoded = run_task(EncodeImagesTask(model=model, images=tuple(images), shape=shape))
            self.artifacts.update(zip(_list_unique_images(prompts), encoded.conditioning, strict=True))
        self.negative = self.artifacts[model.negative_prompt]

    def get_artifact_names(self, prompt: Prompt) -> tuple[str, ...]:
        return tuple(self.artifacts[part] for part in prompt if part is not None)
