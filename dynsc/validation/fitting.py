"""Fitting a preset's event model, its threshold and the reward's scales to labeled clips.

A label says that one of the windows near a fault shows it, and that no window of a fault-free track does. So
the model is a multiple-instance logistic regression, with non-negative weights shrunk toward a prior.
"""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from scipy import optimize, special

from dynsc.errors import DynscError
from dynsc.perception.events.event_detection import detect_events
from dynsc.perception.events.event_model import CUES, EventModel
from dynsc.perception.presets import Preset
from dynsc.perception.tracking.tracker import Tracking
from dynsc.rewards.tracking_score import score_tracking
from dynsc.validation.labels import LabelledClip

FALSE_EVENT_RATE = 0.09
"""Of the fault-free tracks, at the threshold. It includes those with an abrupt event."""
PRIOR_WEIGHTS = (
    dict.fromkeys(CUES, 0.15)
    | dict.fromkeys(("unmatched_soon", "steady_surroundings", "steady_camera", "unoccluded_later"), 0.3)
    | {"unmatched": 0.6}
)
"""For cues of unit variance. A few dozen labeled faults can adjust these, but not replace them."""
PRIOR_STRENGTH = 0.4
POOLING_TEMPERATURE = 0.3
LOGIT_SCALE = 2.0
"""Multiplies the logits, which the prior has shrunk."""
MIN_NEGATIVE_TRACKS = 10


def fit_preset(preset: Preset, clips: Sequence[tuple[LabelledClip, Tracking]]) -> Preset:
    """Return `preset` with an event model and cost scales fitted to the labeled clips."""
    negatives = [
        (
            windows.cues,
            len(tracking.windows),
            bool(detect_events(trajectory, preset.mutation)),
        )
        for clip, tracking in clips
        if clip.group != "faulty"
        for trajectory, windows in zip(tracking.trajectories, tracking.windows, strict=True)
        if len(windows.cues)
    ]
    positives = [
        bag for clip, tracking in clips for bag in _collect_fault_windows(clip, tracking) if len(bag)
    ]
    if len(negatives) < MIN_NEGATIVE_TRACKS or not positives:
        raise DynscError(
            f"fitting needs {MIN_NEGATIVE_TRACKS} tracks in fault-free clips and a fault on a track, "
            f"and found {len(negatives)} and {len(positives)}"
        )
    # A clip's total weight grows with the square root of its track count.
    negative_weights = np.array([track_count**-0.5 for _, track_count, _ in negatives])
    weights = LOGIT_SCALE * _fit_weights([cues for cues, *_ in negatives], negative_weights, positives)
    peaks = np.array([(cues @ weights).max() for cues, _, has_event in negatives if not has_event])
    allowed_count = max(FALSE_EVENT_RATE * len(negatives) - (len(negatives) - len(peaks)), 0.02 * len(peaks))
    model = EventModel(
        weights=dict(zip(CUES, weights.round(4).tolist(), strict=True)),
        bias=-round(float(np.quantile(peaks, 1 - allowed_count / len(peaks))), 4),
        scenes=tuple(sorted({clip.scene for clip, _ in clips})),
    )
    return _fit_scales(preset.model_copy(update={"event_model": model}), [each for _, each in clips])


def _collect_fault_windows(clip: LabelledClip, tracking: Tracking) -> list[np.ndarray]:
    """For each fault, the cues (K, len(CUES)) of the windows in which an event would count as finding it."""
    return [
        np.concatenate(
            [np.empty((0, len(CUES)))]
            + [
                windows.cues[fault.contains_time(windows.spans.mean(1))]
                for trajectory, windows in zip(tracking.trajectories, tracking.windows, strict=True)
                if fault.is_near(trajectory)
            ]
        )
        for fault in clip.faults
    ]


def _fit_weights(
    negatives: list[np.ndarray], negative_weights: np.ndarray, positives: list[np.ndarray]
) -> np.ndarray:
    """Weights (len(CUES),) for unscaled cues. A bag's logit is a soft maximum over its windows."""
    bags = negatives + positives
    is_faulty = np.arange(len(bags)) >= len(negatives)
    bag_weights = (
        np.append(negative_weights / negative_weights.sum(), np.full(len(positives), 1 / len(positives))) / 2
    )
    bag_indices = np.repeat(np.arange(len(bags)), [len(bag) for bag in bags])
    cues = np.concatenate(bags)
    std = np.where(np.ptp(cues, axis=0) > 1e-6, cues.std(0), np.inf)
    inputs = np.column_stack([(cues - cues.mean(0)) / std, np.ones(len(cues))])

    def compute_loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        exponentials = np.exp((inputs @ parameters / POOLING_TEMPERATURE).clip(-200, 200))
        totals = np.bincount(bag_indices, exponentials)
        logits = POOLING_TEMPERATURE * np.log(totals)
        offsets = np.append(parameters[:-1] - [PRIOR_WEIGHTS[name] for name in CUES], 0)
        loss = bag_weights @ np.logaddexp(0, np.where(is_faulty, -logits, logits))
        errors = (bag_weights * (special.expit(logits) - is_faulty) / totals)[bag_indices] * exponentials
        return loss + PRIOR_STRENGTH * offsets @ offsets, errors @ inputs + 2 * PRIOR_STRENGTH * offsets

    bounds = [(0, None)] * len(CUES) + [(None, None)]
    solution = optimize.minimize(compute_loss_and_gradient, np.zeros(len(bounds)), jac=True, bounds=bounds)
    return solution.x[:-1] / std


def _fit_scales(preset: Preset, trackings: Sequence[Tracking]) -> Preset:
    """Each cost's scale is its mean over the clips, as training takes it from the base model's videos."""
    costs = [each for tracking in trackings if (each := score_tracking(tracking, preset, "", "").score.costs)]
    scales = {name: float(f"{fmean(each[name] for each in costs):.2g}") for name in preset.reward.scales}
    return preset.model_copy(update={"reward": preset.reward.model_copy(update={"scales": scales})})
