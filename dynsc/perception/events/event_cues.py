"""Cues (input features of `EventModel`) for gradual events, in sliding windows along a track.

A window compares the subject in one keyframe with the keyframes after it, or with those before it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dynsc.perception.boxes import compute_areas, compute_intersections, get_centers, get_sizes
from dynsc.perception.detection.observations import Observation, VideoObservations
from dynsc.perception.events.event_model import CUES
from dynsc.perception.events.patch_matching import LAGS, PatchMatches
from dynsc.perception.tracking.endpoints import ObservedTrack, TrackEndpoint
from dynsc.perception.trajectory import compute_cosine_distance

MAX_TIME_OFFSET_SECONDS = 0.13
"""The nearest observation represents the subject in a keyframe if it is at most this far from it."""
SMOOTHING_SECONDS = 0.3
MAX_AREA, MAX_SECONDS, MAX_CAMERA_SHIFT = 0.05, 4.5, 0.1
"""The cues saturate at this area fraction, track duration, and camera shift in frame diagonals."""


@dataclass(frozen=True)
class EventWindows:
    spans: np.ndarray
    """(K, 2) start and end in seconds."""
    cues: np.ndarray
    """(K, len(CUES))."""


@dataclass(frozen=True)
class CueExtractor:
    video: VideoObservations
    patches: PatchMatches

    def extract_windows(self, track: ObservedTrack) -> EventWindows:
        """Return a forward and a backward window from each keyframe in which the track is observed."""
        times = np.array([each.seconds for each in track])
        shot = self.video.get_shot(track[0].frame_index)
        track_cues = {
            "detector_doubt": 1 - np.mean([each.confidence for each in track]),
            "duration": np.log(min(len(track) * self.video.period, MAX_SECONDS)),
        }
        spans, rows = [], []
        for source, seconds in enumerate(self.patches.times):
            observation = track[np.abs(times - seconds).argmin()]
            if (
                abs(observation.seconds - seconds) > MAX_TIME_OFFSET_SECONDS
                or self._frame_indices[source] not in shot
            ):
                continue
            for direction in (1, -1):
                if targets := self._list_targets(source, direction, shot):
                    cues = track_cues | self._compute_window_cues(track, times, observation, source, targets)
                    rows.append([cues[name] for name in CUES])
                    spans.append(sorted([seconds, self.patches.times[targets[1]]]))
        return _smooth_windows(np.reshape(spans, (-1, 2)), np.reshape(rows, (-1, len(CUES))))

    def _list_targets(self, source: int, direction: int, shot: range) -> list[int]:
        """Return a keyframe index for each of LAGS, repeating the last one that is inside the shot."""
        targets = [
            target
            for target in (source + direction * lag for lag in LAGS)
            if (source, target) in self.patches.matches and self._frame_indices[target] in shot
        ]
        return targets + targets[-1:] * (len(LAGS) - len(targets))

    def _compute_window_cues(
        self,
        track: ObservedTrack,
        times: np.ndarray,
        observation: Observation,
        source: int,
        targets: list[int],
    ) -> dict[str, float]:
        first_cues, *later_cues = (
            self._compare_keyframes(track, times, observation, source, each) for each in targets
        )
        cues = {name: float(np.mean([each[name] for each in later_cues])) for name in first_cues}
        shifts = self._centers[self.patches.matches[source, targets[0]].indices] - self._centers
        camera_shift = np.median(np.linalg.norm(shifts, axis=1)) / np.hypot(*self.video.frame_size)
        area = float(compute_areas(observation.box))
        return cues | {
            "unmatched_soon": first_cues["unmatched"],
            "steady_camera": -min(camera_shift, MAX_CAMERA_SHIFT),
            "unoccluded_now": observation.area / area,
            "size": np.log(min(area / self.video.frame_size.prod(), MAX_AREA)),
            "full_window": float(targets[0] != targets[1]),
        }

    def _compare_keyframes(
        self, track: ObservedTrack, times: np.ndarray, observation: Observation, source: int, target: int
    ) -> dict[str, float]:
        forward, backward = self.patches.matches[source, target], self.patches.matches[target, source]
        seconds, frame_box = self.patches.times[target], np.concatenate([[0, 0], self.video.frame_size])
        nearest = track[np.abs(times - seconds).argmin()]
        is_observed = abs(nearest.seconds - seconds) <= MAX_TIME_OFFSET_SECONDS
        box = nearest.box if is_observed else _predict_box(track, times, seconds)
        weights = self._compute_patch_weights(observation.box)
        ring_mask = self._select_patches(observation.box, 3) & ~self._select_patches(observation.box, 0.5)
        round_trips = self._centers[backward.indices[forward.indices]] - self._centers
        colors = self.patches.colors[source] - self.patches.colors[target][forward.indices]
        color_changes = np.abs(colors).mean(1)
        other_boxes = self.video.boxes[self._frame_indices[target]]
        covered_area = compute_intersections(other_boxes[other_boxes[:, 3] > box[3]], box).sum()
        return {
            "unmatched": weights @ forward.distances,
            "unmatched_replacement": self._compute_patch_weights(box.clip(0, frame_box[[2, 3, 2, 3]]))
            @ backward.distances,
            "cycle_inconsistent": weights @ (np.abs(round_trips) > 1.5 * self._patch_size).any(1),
            "matched_elsewhere": weights @ ~self._select_patches(box, 1)[forward.indices],
            "colour_change": weights @ color_changes - color_changes.mean(),
            "embedding_change": float(compute_cosine_distance(observation.embedding, nearest.embedding)),
            "confidence_drop": observation.confidence - nearest.confidence * is_observed,
            "steady_surroundings": -np.median(
                forward.distances[ring_mask] if ring_mask.any() else forward.distances
            ),
            "stays_in_frame": float(compute_intersections(box, frame_box) / compute_areas(box)),
            "clear_of_edge": float(not nearest.touched_edges.any()),
            "unoccluded_later": 1 - min(covered_area / compute_areas(box), 1),
        }

    def _compute_patch_weights(self, box: np.ndarray) -> np.ndarray:
        """Return weights (P,) that sum to 1, highest at the box's center. Its border is mostly background."""
        radii = np.maximum(get_sizes(box) / 2, 0.7 * self._patch_size)
        offsets = np.abs(self._centers - get_centers(box)) / radii
        weights = np.clip(1.1 - np.einsum("pc,pc,pc->p", offsets, offsets, offsets), 0, 1) + 1e-9
        return weights / weights.sum()

    def _select_patches(self, box: np.ndarray, margin: float) -> np.ndarray:
        """Return a mask (P,) of the patches within `margin` patches of the box."""
        radii = get_sizes(box) / 2 + margin * self._patch_size
        is_within = np.abs(self._centers - get_centers(box)) <= radii
        return is_within[:, 0] & is_within[:, 1]

    @cached_property
    def _frame_indices(self) -> list[int]:
        """The frame index of each keyframe."""
        return np.searchsorted(self.video.times, self.patches.times).tolist()

    @cached_property
    def _patch_size(self) -> np.ndarray:
        return self.video.frame_size / self.patches.grid[::-1]

    @cached_property
    def _centers(self) -> np.ndarray:
        """(P, 2) x and y in pixels."""
        return (np.indices(self.patches.grid).reshape(2, -1).T[:, ::-1] + 0.5) * self._patch_size


def _predict_box(track: ObservedTrack, times: np.ndarray, seconds: float) -> np.ndarray:
    """Interpolate the box in a gap of the track, or extrapolate it beyond an end."""
    index = int(np.searchsorted(times, seconds))
    if index in (0, len(track)):
        return (TrackEndpoint.from_end(track) if index else TrackEndpoint.from_start(track)).predict_box(
            seconds
        )
    before, after = track[index - 1], track[index]
    return before.box + (after.box - before.box) * (seconds - before.seconds) / (
        after.seconds - before.seconds
    )


def _smooth_windows(spans: np.ndarray, cues: np.ndarray) -> EventWindows:
    """Average each window with its neighbors in time, which include its own span in reverse."""
    midpoints = spans.mean(1)
    weights = np.exp(-0.5 * np.square((midpoints[:, None] - midpoints) / SMOOTHING_SECONDS))
    return EventWindows(spans, weights @ cues / weights.sum(1, keepdims=True))
