"""Scoring labeled clips with a preset, or with presets that are fitted without each clip's scene."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dynsc.errors import DynscError
from dynsc.perception.presets import Preset
from dynsc.perception.tracking.tracker import Tracking
from dynsc.rewards.tracking_score import score_tracking
from dynsc.utils.hashing import derive_seed
from dynsc.validation.agreement import ClipResult
from dynsc.validation.fitting import fit_preset
from dynsc.validation.labels import LabelledClip
from dynsc.validation.perturbations import PERTURBATIONS
from dynsc.validation.tracking_cache import TrackingCache

FOLD_COUNT = 5


@dataclass(frozen=True)
class TrackedClip:
    clip: LabelledClip
    tracking: Tracking
    perturbed: dict[str, Tracking]


def track_clips(
    clips: Sequence[LabelledClip],
    cache: TrackingCache,
    perturbed_count: int,
    on_progress: Callable[[str], None],
) -> list[TrackedClip]:
    """`perturbed_count` of the clips, drawn by their names alone, are also tracked when perturbed."""
    drawn = sorted((clip.path for clip in clips), key=lambda path: derive_seed("perturbed", path.name))
    tracked = []
    for index, clip in enumerate(clips, start=1):
        on_progress(f"{index} of {len(clips)}: {clip.path.name}")
        names = PERTURBATIONS if clip.path in drawn[:perturbed_count] else ()
        perturbed = {name: cache.get_tracking(clip.path, name) for name in names}
        tracked.append(TrackedClip(clip, cache.get_tracking(clip.path), perturbed))
    return tracked


def score_clips(clips: Sequence[TrackedClip], preset: Preset) -> list[ClipResult]:
    fingerprint = preset.fingerprint
    return [
        ClipResult(
            each.clip,
            score_tracking(each.tracking, preset, fingerprint, str(each.clip.path)),
            {
                name: score_tracking(tracking, preset, fingerprint, name).reward
                for name, tracking in each.perturbed.items()
            },
        )
        for each in clips
    ]


def fit_on_clips(clips: Sequence[TrackedClip], preset: Preset) -> Preset:
    return fit_preset(preset, [(each.clip, each.tracking) for each in clips])


def cross_validate(clips: Sequence[TrackedClip], preset: Preset, seed: int) -> list[ClipResult]:
    """Score each fold of scenes with weights, threshold and scales that are fitted on the other folds."""
    faulty_scenes = {each.clip.scene for each in clips if each.clip.faults}
    if len(faulty_scenes) < FOLD_COUNT:
        raise DynscError(
            f"fitting needs faults in {FOLD_COUNT} scenes, and the labels have {len(faulty_scenes)}"
        )
    scenes = sorted(
        {each.clip.scene for each in clips},
        key=lambda scene: (scene in faulty_scenes, derive_seed(seed, scene)),
    )
    results = []
    for fold in range(FOLD_COUNT):
        held_out = scenes[fold::FOLD_COUNT]
        fitted = fit_on_clips([each for each in clips if each.clip.scene not in held_out], preset)
        results += score_clips([each for each in clips if each.clip.scene in held_out], fitted)
    return sorted(results, key=lambda result: result.clip.path)
