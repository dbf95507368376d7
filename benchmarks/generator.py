"""The built-in generator's prompt adherence: python -m benchmarks.generator [ADAPTER]"""

import sys

import numpy as np
import torch

from dynsc import Scorer
from dynsc.generators.families.registry import load_generator
from dynsc.generators.lora.adapters import attach_lora
from dynsc.generators.lora.files import read_full_lora
from dynsc.generators.sampling import sample_videos
from dynsc.perception.backends.blobs import BlobDetector
from dynsc.perception.backends.outline import OutlineEmbedder
from dynsc.perception.trajectory import normalize_embeddings
from dynsc.runs.recipes import load_recipe
from dynsc_trainer.builtin.clips import ShapeClips
from dynsc_trainer.builtin.subjects import SUBJECTS, format_caption, split_combinations

CPU = torch.device("cpu")
MIN_VISIBLE_SECONDS = 1.0
MAX_MATCH_DISTANCE = 0.05
"""The embedding distance within which a blob matches a subject. No two subjects are within 0.12."""


def _embed_visible_blobs(frames: np.ndarray) -> np.ndarray:
    """Return the embeddings of the blobs that are wholly in view."""
    detections = [
        (frame, blob)
        for frame, blobs in zip(frames, BlobDetector().detect(frames), strict=True)
        for blob in blobs
        if blob.box[:2].min() > 0 and blob.box[2:].max() < len(frame)
    ]
    return OutlineEmbedder().embed(detections)


def measure_prompt_match(
    seconds: float, videos: int, guidance: float, adapter: str | None = None
) -> dict[str, float]:
    """Sample the held-out `report` prompts with the demo's number of steps."""
    recipe = load_recipe("demo")
    [stage], shape = recipe.stages, recipe.video.get_clip_shape(seconds)
    generator, subject_sets = load_generator(recipe.model, CPU), split_combinations()["report"][:videos]
    policy = attach_lora(generator.transformer, read_full_lora(adapter)) if adapter else generator.transformer
    *texts, negative = generator.encode_prompts([*map(format_caption, subject_sets), ""])
    sampler = stage.evaluation.sampler.model_copy(update={"guidance": guidance})
    _, clips = sample_videos(generator, policy, texts, negative, range(videos), shape, sampler)

    renderer = ShapeClips(CPU)
    center = torch.full((len(SUBJECTS), 1, 1, 2), 0.5)
    subject_indices = torch.arange(len(SUBJECTS))[:, None]
    reference_frames = renderer.render_subjects(subject_indices, center, shape)[:, 0].numpy()
    reference_embeddings = normalize_embeddings(_embed_visible_blobs(reference_frames))
    visible_subjects = [
        (1 - _embed_visible_blobs(clip.frames) @ reference_embeddings.T < MAX_MATCH_DISTANCE).sum(0)
        >= MIN_VISIBLE_SECONDS * clip.fps
        for clip in clips
    ]
    scores = list(map(Scorer("shapes").score, clips))
    return {
        "all subjects shown": np.mean(
            [
                is_visible[list(combination)].all()
                for is_visible, combination in zip(visible_subjects, subject_sets, strict=True)
            ]
        ),
        "motion": np.mean([score.guards.motion or 0 for score in scores]),
        "SR": np.mean([score.metrics.sr or 0 for score in scores]),
    }


if __name__ == "__main__":
    for length, scale in ((5, 1.0), (5, 2.0), (10, 2.0), (30, 2.0)):
        results = measure_prompt_match(length, 64, scale, *sys.argv[1:])
        print(
            f"{length} s, guidance {scale}:",
            ", ".join(f"{name} {value:.2f}" for name, value in results.items()),
        )
