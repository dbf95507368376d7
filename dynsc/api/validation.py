"""`validate_preset`: measuring a preset on synthetic videos, on camera footage, or against labels."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dynsc.api.arguments import convert_to_strings, require_integer
from dynsc.api.scoring import ScorerOptions
from dynsc.errors import DynscError, VideoError
from dynsc.perception.backends import load_embedder
from dynsc.perception.presets import PATCH_COUNT, Preset
from dynsc.rewards.scorer import Scorer
from dynsc.utils.files import require_replaceable, write_text
from dynsc.validation.agreement import ClipResult, Estimate, measure_agreement
from dynsc.validation.caching_scorer import CachingScorer
from dynsc.validation.calibration import calibrate_preset
from dynsc.validation.experiment import Experiment, run_experiment
from dynsc.validation.footage import InjectionResult, ScoredClip, collect_subject_crops, run_fault_injection
from dynsc.validation.label_evaluation import cross_validate, fit_on_clips, score_clips, track_clips
from dynsc.validation.labels import read_labels
from dynsc.validation.synthetic import SyntheticVideo
from dynsc.validation.tracking_cache import TrackingCache
from dynsc.video.arrays import VideoArgumentError
from dynsc.video.search import find_videos
from dynsc.video.sources import open_video

CALIBRATION_SEED = -1
LABELS_FORMAT = 1
LABELS_SIGNATURE = rb'\{\s*"format": \d+,\s*"cross_validated"'

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class SyntheticValidation:
    experiment: Experiment


@dataclass(frozen=True)
class FootageValidation:
    clips: list[InjectionResult]
    total: InjectionResult
    held_out: InjectionResult | None
    """The total of the clips that were not used for calibration. None without calibration."""
    preset: Preset
    preset_path: Path | None
    """The calibrated preset's file."""


@dataclass(frozen=True)
class LabelValidation:
    clips: list[ClipResult]
    estimates: dict[str, Estimate | None]
    fingerprint: str
    fitted_clip_count: int
    """The number of clips that were scored with a preset fitted on their own scene."""
    preset_path: Path | None
    """The file of the preset that was fitted on all clips. The estimates are then cross-validated."""


def validate_preset(
    preset: str | Path | None = None,
    output_directory: str | Path = "validation",
    *,
    footage: str | Path | Sequence[str | Path] | None = None,
    labels: str | Path | None = None,
    fit: bool = False,
    calibrate: bool = True,
    perturbed: int = 12,
    sites: int = 3,
    seed: int = 0,
    seeds: int = 3,
    whole_frame: str = "facebook/dinov2-small",
    detector: str | None = None,
    embedder: str | None = None,
    classes: str | Sequence[str] | None = None,
    fps: float | None = None,
    device: str = "auto",
) -> SyntheticValidation | FootageValidation | LabelValidation:
    """Measure a preset on videos with known faults. Without `footage` or `labels` they are synthetic.

    Args:
        preset: A preset's name or file. By default `detr`, or `shapes` for synthetic videos.
        output_directory: Receives the results as JSON, and any calibrated or fitted `preset.json`.
        footage: Camera footage to inject faults into: files, directories or globs.
        labels: A directory with `clips.tsv` and `faults.tsv`.
        fit: With `labels`: refit the preset, and cross-validate it by scene.
        calibrate: With `footage`: set the thresholds on every other clip.
        perturbed: With `labels`: the number of clips to score again mirrored, re-encoded and resized.
        sites: With `footage`: injection sites per clip and kind of fault.
        seed: Selects the injection sites, or the folds of `fit`.
        seeds: Synthetic videos per condition.
        whole_frame: The embedder of the whole-frame score in the synthetic experiment.
        detector: Replaces the preset's detector.
        embedder: Replaces the preset's embedder.
        classes: The detector classes that count as subjects.
        fps: The frame rate of directories of frames and of `.npy` files.
        device: A torch device, or `auto`.
    """
    if (labels and footage) or (fit and not labels):
        raise DynscError("give either footage or --labels DIR; --fit needs --labels")
    for name, value, minimum in (("perturbed", perturbed, 0), ("sites", sites, 0), ("seeds", seeds, 1)):
        require_integer(name, value, minimum)
    options, directory = (
        ScorerOptions(preset, None, device, fps, detector, embedder, classes),
        Path(output_directory),
    )
    if labels:
        return _validate_labels(Path(labels), options, directory, perturbed, seed, fit=fit)
    if footage:
        return _validate_footage(
            convert_to_strings(footage), options, directory, sites, seed, calibrate=calibrate
        )
    return _validate_synthetic(options, directory, seeds, whole_frame)


def require_absent(directory: Path, *names: str) -> None:
    for name in names:
        if (directory / name).exists():
            raise DynscError(f"{directory / name} exists; remove it or choose another --out")


def _validate_synthetic(
    options: ScorerOptions, directory: Path, seed_count: int, whole_frame: str
) -> SyntheticValidation:
    require_absent(directory, "synthetic.json")
    directory.mkdir(parents=True, exist_ok=True)
    scorer = CachingScorer(options.resolve_preset("shapes"), options.device)
    whole_frame_embedder = load_embedder(whole_frame, scorer.preset.crop_side, options.device)
    if not scorer.preset.calibrated:
        video = SyntheticVideo.from_seed(CALIBRATION_SEED, 0, local=False, slow=False)
        scorer.set_preset(calibrate_preset(scorer.preset, [scorer.score_frames(video, "calibration")]))
        logger.info(
            "Calibrated on a fault-free video of another seed: mutation above %s", scorer.preset.mutation
        )
    experiment = run_experiment(
        scorer,
        whole_frame_embedder,
        seed_count,
        lambda row: logger.info("Measured the faults '%s' at fraction %s", row.faults, row.share),
    )
    write_text(directory / "synthetic.json", experiment.model_dump_json(indent=2))
    return SyntheticValidation(experiment)


def _validate_footage(
    paths: Sequence[str],
    options: ScorerOptions,
    directory: Path,
    site_count: int,
    seed: int,
    *,
    calibrate: bool,
) -> FootageValidation:
    names = [name for path in paths for name in find_videos(path)]
    if calibrate and len(names) < 2:
        raise DynscError(f"calibration needs at least 2 videos, so that one is held out; got {len(names)}")
    require_absent(directory, "footage.json", "preset.json")
    directory.mkdir(parents=True, exist_ok=True)
    scorer = CachingScorer(options.resolve_preset(), options.device)
    calibration_names, preset_path = [], None
    if calibrate:
        calibration_names, preset_path = names[::2], directory / "preset.json"
        scored = [_score_clip(scorer, name, options.fps).clean for name in calibration_names]
        scorer.set_preset(calibrate_preset(scorer.preset, scored))
        write_text(preset_path, scorer.preset.model_dump_json(indent=2))
    clips = [_score_clip(scorer, name, options.fps) for name in names]
    crops, results = collect_subject_crops(clips), []
    for clip in clips:
        logger.info("Injecting faults into %s", clip.name)
        results.append(run_fault_injection(scorer, clip, crops, site_count, seed))
    total, held_out = InjectionResult.sum_results("all", results), None
    if calibrate:
        held_out_results = [each for each in results if each.name not in calibration_names]
        held_out = InjectionResult.sum_results("not used to calibrate", held_out_results)
    stored = {
        "preset": scorer.fingerprint,
        "calibrated_on": calibration_names,
        "rows": [each.model_dump() for each in (*results, total, held_out) if each],
    }
    write_text(directory / "footage.json", json.dumps(stored, indent=2))
    return FootageValidation(results, total, held_out, scorer.preset, preset_path)


def _score_clip(scorer: Scorer, name: str, fps: float | None) -> ScoredClip:
    logger.info("Reading %s", name)
    try:
        video = open_video(name, fps)
        return ScoredClip(name, video, scorer.score_frames(video, name))
    except (VideoError, VideoArgumentError) as error:
        raise DynscError(f"{name}: {error}") from error


def _validate_labels(
    labels_directory: Path,
    options: ScorerOptions,
    directory: Path,
    perturbed_count: int,
    seed: int,
    *,
    fit: bool,
) -> LabelValidation:
    clips, preset = read_labels(labels_directory), options.resolve_preset()
    if fit and preset.has_neural_detector and not preset.patch_count:
        preset = preset.model_copy(update={"patch_count": PATCH_COUNT})
    if fit and not preset.patch_count:
        raise DynscError(f"--fit needs a preset with a neural detector, and {preset.name} has none")
    if fit:
        require_absent(directory, "preset.json")
    require_replaceable(directory / "labels.json", LABELS_SIGNATURE)
    directory.mkdir(parents=True, exist_ok=True)
    scorer = Scorer(preset, options.device)
    cache = TrackingCache(scorer, directory / "cache", options.fps)
    tracked = track_clips(clips, cache, perturbed_count, logger.info)

    if fit:
        results, fitted_clip_count = cross_validate(tracked, preset, seed), 0
        write_text(directory / "preset.json", fit_on_clips(tracked, preset).model_dump_json(indent=2))
    else:
        fitted_scenes = preset.event_model.scenes if preset.event_model else ()
        results = score_clips(tracked, preset)
        fitted_clip_count = sum(clip.scene in fitted_scenes for clip in clips)

    estimates = measure_agreement(results)
    stored = {
        "format": LABELS_FORMAT,
        "cross_validated": fit,
        "preset": scorer.fingerprint,
        "measures": {name: estimate and estimate.model_dump() for name, estimate in estimates.items()},
        "clips": [
            {"file": str(each.clip.path), "group": each.clip.group, "reward": each.reward}
            | {"faults": len(each.clip.faults), "missed_faults": len(each.missed_faults)}
            | {"perturbed_rewards": each.perturbed_rewards}
            | each.scored.score.model_dump(include={"terms", "costs", "events"})
            for each in results
        ],
    }
    write_text(directory / "labels.json", json.dumps(stored, indent=2))
    preset_path = directory / "preset.json" if fit else None
    return LabelValidation(results, estimates, scorer.fingerprint, fitted_clip_count, preset_path)
