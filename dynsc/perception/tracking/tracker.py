"""From per-frame observations to one trajectory per subject."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from dynsc.perception.backends.protocol import Embedder
from dynsc.perception.boxes import compute_intersections
from dynsc.perception.detection.observations import Observation, VideoObservations
from dynsc.perception.events.abrupt_events import detect_abrupt_events
from dynsc.perception.events.boundaries import get_distant_area
from dynsc.perception.events.event_cues import CueExtractor, EventWindows
from dynsc.perception.events.patch_matching import PatchMatches
from dynsc.perception.presets import Preset
from dynsc.perception.tracking.association import MAX_GAP_SECONDS, associate_observations
from dynsc.perception.tracking.endpoints import ObservedTrack, list_endpoints
from dynsc.perception.trajectory import FrameQuality, Trajectory
from dynsc.video.clip import Frame

MIN_AREA_PIXELS = 8
"""The lower bound of a subject's minimum area, for small frames."""
MIN_CONFIDENT_FRACTION = 0.25
"""A track with a smaller fraction of high-confidence observations is a false positive."""
MIN_TRACK_SECONDS = 0.5
"""A shorter track counts only if it has an event, so that short tracks do not dilute SR."""
FULL_WEIGHT_SECONDS, FULL_WEIGHT_CONFIDENT_FRACTION, FULL_WEIGHT_AREA_RATIO = 1.5, 0.7, 4.0
"""A track's weight rises linearly from 0 at the minimum duration, fraction and area, to 1 at these."""
MIN_WEIGHT, MIN_WEIGHT_WITH_EVENT = 0.01, 0.2


@dataclass(frozen=True)
class Tracking:
    """All the model outputs that a video's score is computed from."""

    times: np.ndarray
    """Of the sampled frames, in seconds."""
    period: float
    cuts: list[int]
    quality: FrameQuality
    trajectories: list[Trajectory]
    windows: list[EventWindows]
    """One per trajectory. Empty if the preset matches no patches."""


def build_tracking(
    video: VideoObservations,
    patches: PatchMatches | None,
    preset: Preset,
    frames: Iterable[Frame],
    embedder: Embedder,
) -> Tracking:
    """Associate observations into tracks, detect their abrupt events, and keep those that are subjects.

    Args:
        patches: The source of the gradual event cues, if the preset uses them.
        frames: The sampled frames of `video`. They and `embedder` are used only to verify events.
    """
    min_area = max(preset.tiny * video.frame_size.prod(), MIN_AREA_PIXELS)
    tracks = associate_observations(video, preset.same_look, has_neural_detector=preset.has_neural_detector)
    tracks = [each for each in tracks if _is_subject(each, video, preset, min_area, preset.min_confidence)]
    track_events = detect_abrupt_events(tracks, video, min_area, preset, frames, embedder)
    # A low-confidence track counts as a subject if it has a verified event.
    subjects = [
        (track, events)
        for track, events in zip(tracks, track_events, strict=True)
        if events or _is_subject(track, video, preset, min_area, preset.sure_confidence)
    ]
    merged = {observation for track, _ in subjects for observation in _find_merged_observations(track, video)}

    trajectories: list[Trajectory] = []
    cue_extractor, windows = patches and CueExtractor(video, patches), []
    for track, events in subjects:
        if not events and len(track) * video.period < MIN_TRACK_SECONDS:
            continue
        trajectory = Trajectory(
            id=len(trajectories) + 1,
            label=_get_majority_label(track),
            period=video.period,
            times=np.array([each.seconds for each in track]),
            embeddings=np.array([each.embedding for each in track], float),
            valid_mask=_compute_valid_mask(track, merged, preset.min_visible, min_area),
            centers=np.array([each.center for each in track]) / np.hypot(*video.frame_size),
            boxes=np.array([each.box for each in track]) / np.tile(video.frame_size, 2),
            areas=np.array([each.area for each in track]) / video.frame_size.prod(),
            abrupt_events=events,
            weight=_compute_track_weight(track, video, preset, min_area, has_event=bool(events)),
            reference_seconds=preset.reference_seconds,
        )
        if preset.has_neural_detector:
            trajectory = _interpolate_gaps(trajectory, track, video)
        trajectories.append(trajectory)
        if cue_extractor:
            windows.append(cue_extractor.extract_windows(track))
    return Tracking(video.times, video.period, video.cuts, video.quality, trajectories, windows)


def _compute_track_weight(
    track: ObservedTrack, video: VideoObservations, preset: Preset, min_area: float, *, has_event: bool
) -> float:
    """The weight is near 0 for a borderline track, so the reward is nearly continuous at the thresholds."""
    if not preset.has_neural_detector:
        return 1.0
    confident_fraction = np.mean([each.confidence >= preset.sure_confidence for each in track])
    weight = (
        np.interp(len(track) * video.period, [MIN_TRACK_SECONDS, FULL_WEIGHT_SECONDS], [0, 1])
        * np.interp(confident_fraction, [MIN_CONFIDENT_FRACTION, FULL_WEIGHT_CONFIDENT_FRACTION], [0, 1])
        * np.interp(np.mean([each.area for each in track]) / min_area, [1, FULL_WEIGHT_AREA_RATIO], [0, 1])
    )
    return max(float(weight), MIN_WEIGHT_WITH_EVENT if has_event else MIN_WEIGHT)


def _interpolate_gaps(trajectory: Trajectory, track: ObservedTrack, video: VideoObservations) -> Trajectory:
    """Add the frames in which the subject was missed or occluded, with interpolated boxes, as invalid."""
    times = video.times[track[0].frame_index : track[-1].frame_index + 1]
    previous_indices = np.searchsorted(trajectory.times, times, side="right") - 1
    is_observed = trajectory.times[previous_indices] == times

    def interpolate_values(values: np.ndarray) -> np.ndarray:
        return np.apply_along_axis(lambda column: np.interp(times, trajectory.times, column), 0, values)

    return replace(
        trajectory,
        times=times,
        embeddings=trajectory.embeddings[previous_indices],
        valid_mask=trajectory.valid_mask[previous_indices] & is_observed,
        interpolated_indices=tuple(np.flatnonzero(~is_observed).tolist()),
        centers=interpolate_values(trajectory.centers),
        boxes=interpolate_values(trajectory.boxes),
        areas=interpolate_values(trajectory.areas),
    )


def _get_majority_label(track: ObservedTrack) -> str:
    return Counter(observation.label for observation in track).most_common(1)[0][0]


def _is_subject(
    track: ObservedTrack, video: VideoObservations, preset: Preset, min_area: float, min_confidence: float
) -> bool:
    """Classes are filtered per track, not per frame, so that a track survives a change of class."""
    if not preset.is_subject_class(_get_majority_label(track).lower()):
        return False
    count = sum(each.confidence >= min_confidence and each.area >= min_area for each in track)
    return count >= max(1, round(preset.sure_seconds / video.period), MIN_CONFIDENT_FRACTION * len(track))


def _find_merged_observations(track: ObservedTrack, video: VideoObservations) -> set[Observation]:
    """Return the observations on the undetected subject's predicted path, which may include its pixels."""
    observed_frames = {observation.frame_index for observation in track}
    merged: set[Observation] = set()
    for endpoint in list_endpoints(track):
        shot = video.get_shot(endpoint.observation.frame_index)
        for step in range(1, round(MAX_GAP_SECONDS / video.period) + 1):
            frame_index = endpoint.observation.frame_index + endpoint.direction * step
            if frame_index in observed_frames or frame_index not in shot:
                break
            predicted_box = endpoint.predict_amodal_box(video.times[frame_index])
            overlapping = np.flatnonzero(compute_intersections(predicted_box, video.boxes[frame_index]))
            if not len(overlapping):
                break
            merged.update(video.observations[frame_index][index] for index in overlapping)
    return merged


def _compute_valid_mask(
    track: ObservedTrack, merged: set[Observation], min_visible: float, min_area: float
) -> np.ndarray:
    """Select the observations that are fully visible, or of about a fully visible area, and not distant."""
    is_full = np.array([each.is_fully_visible and each not in merged for each in track])
    areas, indices = np.array([each.area for each in track]), np.arange(len(track))
    full_areas = (
        np.interp(indices, indices[is_full], areas[is_full]) if is_full.any() else np.quantile(areas, 0.9)
    )
    is_visible = is_full | (np.minimum(areas / full_areas, full_areas / areas) >= min_visible)
    return is_visible & (areas >= get_distant_area(areas, min_area))
