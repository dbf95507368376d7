"""`generate_videos`: sampling videos into a directory."""

__lazy_modules__ = [
    "torch",
    "dynsc.exchange.artifacts",
    "dynsc.exchange.prompt_encoding",
    "dynsc.generators.exports",
    "dynsc.generators.families.registry",
    "dynsc.generators.lora.adapters",
    "dynsc.generators.lora.arithmetic",
    "dynsc.generators.protocol",
    "dynsc.generators.chunks",
    "dynsc.utils.devices",
]

import logging
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import nn

from dynsc.api.arguments import Dtype, ProgressFactory, convert_to_strings
from dynsc.api.generation_options import GenerationOptions, SelectedLora, select_loras
from dynsc.api.generation_source import GenerationSource, open_source
from dynsc.api.run_policy import compute_fingerprint, describe_sampler, require_recorded_base
from dynsc.api.video_directory import VideoDirectory, VideoRequest, plan_videos, sanitize_stem
from dynsc.config.model import ClipShape, SamplerConfig
from dynsc.config.stage import split_into_chunks
from dynsc.errors import DynscError
from dynsc.exchange.artifacts import ArtifactStore
from dynsc.exchange.prompt_encoding import EncodedPrompts, run_encode_task, store_images
from dynsc.generators.architecture import require_pipeline_layout
from dynsc.generators.chunks import sample_chunked_videos
from dynsc.generators.exports import load_parameters
from dynsc.generators.families.registry import load_generator
from dynsc.generators.lora.adapters import attach_lora
from dynsc.generators.lora.arithmetic import require_matching_shapes, sum_loras
from dynsc.generators.protocol import Generator
from dynsc.prompts import require_images
from dynsc.utils.devices import resolve_device
from dynsc.utils.hashing import hash_tensors
from dynsc.utils.progress import ProgressCallback, log_progress
from dynsc.video.encode import write_video

VBENCH_VIDEOS_PER_PROMPT = 5

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GeneratedVideo:
    path: Path
    prompt: str
    seed: int


@dataclass(frozen=True)
class GenerationResult:
    video_directory: Path
    videos: list[GeneratedVideo]
    """All requested videos, including those that an earlier call wrote."""
    generated_count: int
    """The number of videos that this call wrote."""
    shape: ClipShape
    sampler: SamplerConfig


def generate_videos(
    source: str | Path,
    output_directory: str | Path,
    *,
    prompts: str | Sequence[str] | None = None,
    prompt_file: str | Path | None = None,
    images: str | Path | Sequence[str | Path] | None = None,
    limit: int | None = None,
    count: int | None = None,
    seed: int | None = None,
    size: str | tuple[int, int] | None = None,
    seconds: float | None = None,
    chunk_seconds: float | None = None,
    fps: float | None = None,
    steps: int | None = None,
    guidance: float | None = None,
    shift: float | None = None,
    negative_prompt: str | None = None,
    stage: str | None = None,
    checkpoint: str | int | None = None,
    base: bool = False,
    loras: str | Path | Sequence[str | Path] | None = None,
    vbench: bool = False,
    lossless: bool = False,
    batch: int | None = None,
    dtype: Dtype | None = None,
    device: str = "auto",
    open_progress: ProgressFactory = log_progress,
) -> GenerationResult:
    """Sample videos. An argument that is None takes its value from the source's evaluation settings.

    Args:
        source: A run directory, a recipe, or a model's directory or hub name.
        output_directory: A new directory. The same call again generates only the missing videos.
        prompts: Prompt texts.
        prompt_file: A txt, csv or jsonl file, in place of `prompts`.
        images: The first frame of all prompts, or one per prompt.
        limit: Use only the first `limit` prompts.
        count: Videos per prompt. By default 1, or 5 with `vbench`.
        seed: The first video's seed. Each further video increments it.
        size: `(width, height)`, or a string such as `832x480`.
        seconds: The duration. A clip has `seconds * fps + 1` frames.
        chunk_seconds: Sample in chunks of this length, each continuing the last. Image-to-video only.
        fps: The frame rate that the model was trained at.
        steps: The number of sampling steps.
        guidance: The classifier-free guidance scale; 1 disables guidance.
        shift: A flow model's timestep shift.
        negative_prompt: The negative prompt of classifier-free guidance.
        stage: A stage's name. By default, the last stage.
        checkpoint: `best`, `last` or an update number. By default, the result with a valid gain.
        base: Sample from the weights that the run started from.
        loras: `PATH` or `PATH:STRENGTH` of each LoRA, which together replace the source's adapter.
        vbench: Name the files `PROMPT-INDEX.mp4`.
        lossless: Encode the exact frames, in a format that browsers can't play.
        batch: Videos per model call.
        dtype: The dtype of the model's weights.
        device: A torch device, or `auto`.
        open_progress: Takes the number of missing videos, and yields a progress callback.
    """
    options = GenerationOptions(
        prompts=convert_to_strings(prompts),
        prompt_file=None if prompt_file is None else str(prompt_file),
        images=list(map(Path, convert_to_strings(images))),
        limit=limit,
        count=count,
        seed=seed,
        size=size,
        seconds=seconds,
        chunk_seconds=chunk_seconds,
        fps=fps,
        steps=steps,
        guidance=guidance,
        shift=shift,
        negative_prompt=negative_prompt,
        dtype=dtype,
        batch=batch,
    )
    opened_source = open_source(str(source), stage, base, checkpoint)
    settings, directory = opened_source.settings, VideoDirectory(Path(output_directory))
    model = options.resolve_model(settings)
    require_pipeline_layout(model)
    selected_loras = select_loras(convert_to_strings(loras), opened_source)
    if any(each.metadata.includes_frozen_loras for each in selected_loras):
        model = model.model_copy(update={"frozen_loras": ()})

    generator = load_generator(model, resolve_device(device))
    recorded_samplers = [each.metadata.sampler for each in selected_loras if each.metadata.sampler]
    sampler = options.resolve_sampler(settings, generator, recorded_samplers)
    shape, resolved_prompts = options.resolve_shape(settings), options.resolve_prompts(settings)
    chunk_shape, chunk_count = split_into_chunks(shape, chunk_seconds or settings.chunk_seconds)
    if chunk_count > 1 and not generator.needs_image:
        raise DynscError("--chunk-seconds needs an image-to-video model")
    generator.validate_shape(chunk_shape)
    require_images(resolved_prompts, generator.needs_image)
    count = count or (VBENCH_VIDEOS_PER_PROMPT if vbench else 1)
    requests = plan_videos(resolved_prompts, count, settings.seed if seed is None else seed, vbench)
    policy, weights_fingerprint = _load_policy(generator, opened_source, selected_loras)
    record = {
        "model": generator.spec.model_dump(mode="json"),
        "weights": weights_fingerprint,
        "adapter": ",".join(each.digest for each in selected_loras) or None,
        "shape": shape.model_dump(),
        "chunk_count": chunk_count,
        "sampler": sampler.model_dump(),
        "lossless": lossless,
    }

    with directory.acquire_lock(record, requests, vbench) as missing:
        lora_names = "".join(f" with {each.lora.name}" for each in selected_loras)
        logger.info("Model: %s%s", generator.spec.path, lora_names)
        description = f"{shape.frames} frames of {shape.width}x{shape.height} at {shape.fps:g} fps"
        logger.info(
            "%d of %d videos to make: %s, %s",
            len(missing),
            len(requests),
            description,
            describe_sampler(sampler),
        )
        if vbench and any(sanitize_stem(prompt.text) != prompt.text for prompt in resolved_prompts):
            quoted_path = shlex.quote(str(directory.vbench_prompts))
            logger.warning("some prompts can't be file names; give VBench --prompt_file %s", quoted_path)
        if missing:
            writer = _VideoWriter(
                generator, policy, chunk_shape, chunk_count, sampler, batch or settings.batch, lossless
            )
            try:
                with open_progress(len(missing)) as on_progress:
                    writer.write_videos(directory, missing, on_progress)
            except KeyboardInterrupt:
                logger.info("Interrupted. The same command generates the remaining videos.")
                raise
    videos = [GeneratedVideo(directory.videos / each.name, each.prompt.text, each.seed) for each in requests]
    return GenerationResult(directory.videos, videos, len(missing), shape, sampler)


def _load_policy(
    generator: "Generator", source: GenerationSource, loras: Sequence[SelectedLora]
) -> "tuple[nn.Module, str]":
    """Return the transformer with its LoRAs, and the fingerprint of its weights without them."""
    require_recorded_base(source.settings.model, source.base_fingerprint, generator)
    transformer, weights_fingerprint = generator.transformer, generator.fingerprint
    for lora, _, metadata in loras:
        require_matching_shapes(transformer, lora)
        model = generator.spec.model_copy(update={"dtype": metadata.base_dtype})
        if metadata.base_fingerprint and metadata.base_fingerprint != compute_fingerprint(model, generator):
            logger.warning(
                "the LoRA %s was trained on other weights than those of '%s'", lora.name, model.path
            )
    if source.policy and (parameters := source.policy.parameters):
        load_parameters(transformer, parameters)
        weights_fingerprint = hash_tensors(parameters.items())
    policy = attach_lora(transformer, sum_loras([each.lora for each in loras])) if loras else transformer
    return policy, weights_fingerprint


class _VideoWriter(NamedTuple):
    generator: "Generator"
    policy: "nn.Module"
    chunk_shape: ClipShape
    chunk_count: int
    sampler: SamplerConfig
    batch_size: int
    lossless: bool

    def write_videos(
        self, directory: VideoDirectory, requests: Sequence[VideoRequest], on_progress: ProgressCallback
    ) -> None:
        generator, shape, prompts = self.generator, self.chunk_shape, [request.prompt for request in requests]
        store = ArtifactStore(directory.encodings)
        images, encode = store_images(prompts, shape, store), partial(run_encode_task, generator, store)
        encoded = EncodedPrompts(prompts, images, generator.spec, shape, encode)
        on_progress(0, "videos")
        for start in range(0, len(requests), self.batch_size):
            batch = requests[start : start + self.batch_size]
            _, videos = sample_chunked_videos(
                generator,
                self.policy,
                [store.load_tensors(*encoded.get_artifact_names(request.prompt)) for request in batch],
                store.load_tensors(encoded.negative),
                [request.seed for request in batch],
                shape,
                self.sampler,
                chunk_count=self.chunk_count,
            )
            for request, video in zip(batch, videos, strict=True):
                write_video(directory.videos / request.name, video.frames, video.fps, lossless=self.lossless)
            on_progress(start + len(batch), "videos")
