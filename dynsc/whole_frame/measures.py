"""The names and descriptions of the whole-frame measures, and the models that they use."""

from dataclasses import dataclass
from typing import Literal, TypedDict

ModelRole = Literal["subject", "clip", "video"]


@dataclass(frozen=True)
class WholeFrameModels:
    """transformers models, by hub name or directory."""

    subject: str = "facebook/dinov2-small"
    """A DINO vision transformer."""
    clip: str = "laion/CLIP-ViT-B-32-laion2B-s34B-b79K"
    video: str = "MCG-NJU/videomae-base-finetuned-kinetics"
    """A video classifier, for FVD and IS."""


@dataclass(frozen=True)
class Measure:
    """A per-video value. Higher is better."""

    title: str
    description: str
    model_role: ModelRole | None = None
    """The field of `WholeFrameModels` that it depends on."""
    needs_prompt: bool = False


MEASURES = {
    "subject_consistency": Measure(
        "Subject consistency (VBench-style)",
        "Mean DINO similarity of each frame to the previous and the first frame.",
        "subject",
    ),
    "background_consistency": Measure(
        "Background consistency (VBench-style)",
        "Mean CLIP similarity of each frame to the previous and the first frame.",
        "clip",
    ),
    "temporal_flickering": Measure(
        "Temporal flickering (VBench-style)",
        "One minus the mean absolute difference between consecutive frames. Motion lowers it too.",
    ),
    "motion_smoothness": Measure(
        "Motion smoothness (VBench-style)",
        "One minus the mean absolute error of interpolating every second frame by optical flow.",
    ),
    "dynamic_degree": Measure(
        "Dynamic degree (VBench-style)",
        "The fraction of videos with large motion, by optical flow.",
    ),
    "prompt_alignment": Measure(
        "Prompt alignment (VBench-style)",
        "Mean CLIP similarity between the prompt and the frames.",
        "clip",
        needs_prompt=True,
    ),
}
DEFAULT_MEASURES = tuple(MEASURES)
VIDEO_FEATURES = "video_features"
"""Selects a video's `VideoFeatures` in place of a measure's name."""


class VideoFeatures(TypedDict):
    """A video classifier's outputs for one video: the inputs of FVD and IS."""

    embedding: list[float]
    logits: list[float]
