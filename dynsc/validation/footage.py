"""A scorer's false events on camera footage, which has no real ones, and its recall of injected faults."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from pydantic import BaseModel

from dynsc.metrics.consistency import compute_end_to_end_distance
from dynsc.perception.boxes import compute_areas, compute_intersections
from dynsc.perception.detection.frame_sampling import sample_frames
from dynsc.perception.trajectory import Trajectory
from dynsc.rewards.scorer import ScoredVideo, Scorer
from dynsc.utils.hashing import derive_seed
from dynsc.validation.fault_injection import (
    FAULT_KINDS,
    SWAP_SECONDS,
    FaultKind,
    InjectionSite,
    choose_sites,
    extract_excerpts,
    inject_fault,
)
from dynsc.video.clip import Frame

TOLERANCE_SECONDS = 0.3
MIN_DRIFT_RATIO = 1.5
"""An injected identity drift is detected if it multiplies the end-to-end distance by more than this."""

SubjectCrop = tuple[str, np.ndarray]
"""A class label, and RGB uint8 pixels (H, W, 3)."""


@dataclass(frozen=True)
class ScoredClip:
    name: str
    video: Iterable[Frame]
    clean: ScoredVideo
    """The score of the unmodified video."""

    @cached_property
    def height(self) -> int:
        return len(next(iter(self.video)).pixels)


class InjectionResult(BaseModel):
    """Counts for one clip or several. `tracks` and the events are those of the unmodified footage."""

    name: str
    tracks: int
    tracks_with_events: int
    events: int
    injected: dict[FaultKind, int]
    found: dict[FaultKind, int]

    @classmethod
    def sum_results(cls, name: str, results: Sequence[Self]) -> Self:
        counts = {
            key: sum(getattr(result, key) for result in results)
            for key in ("tracks", "tracks_with_events", "events")
        }
        counts_by_kind = {
            key: {kind: sum(getattr(result, key)[kind] for result in results) for kind in FAULT_KINDS}
            for key in ("injected", "found")
        }
        return cls.model_validate({"name": name} | counts | counts_by_kind)

    @property
    def sr(self) -> float:
        return self.tracks_with_events / self.tracks if self.tracks else math.nan

    @property
    def recall(self) -> float:
        """Over the faults that should cause an event, which identity drift should not."""
        injected, found = (sum(counts.values()) - counts["drift"] for counts in (self.injected, self.found))
        return found / injected if injected else math.nan


def collect_subject_crops(clips: Sequence[ScoredClip]) -> list[SubjectCrop]:
    """Return a crop of one subject per clip, to replace other subjects with."""
    crops = []
    for clip in clips:
        for site in choose_sites(clip.clean, clip.height, count=1, seed=0):
            frame = next(frame for frame in clip.video if frame.seconds >= site.seconds)
            crops.append((site.subject.label, site.crop_subject(Frame(site.seconds, frame.pixels)).copy()))
    return crops


def run_fault_injection(
    scorer: Scorer, clip: ScoredClip, crops: Sequence[SubjectCrop], site_count: int, seed: int
) -> InjectionResult:
    """Inject every kind of fault at up to `site_count` sites. `crops` is from `collect_subject_crops`."""
    outcomes = list(_run_trials(scorer, clip, crops, site_count, seed))
    score = clip.clean.score
    return InjectionResult(
        name=clip.name,
        tracks=len(score.tracks),
        tracks_with_events=len({event.track for event in score.events}),
        events=len(score.events),
        injected={kind: sum(each == kind for each, _ in outcomes) for kind in FAULT_KINDS},
        found={kind: outcomes.count((kind, True)) for kind in FAULT_KINDS},
    )


def _run_trials(
    scorer: Scorer, clip: ScoredClip, crops: Sequence[SubjectCrop], site_count: int, seed: int
) -> Iterator[tuple[FaultKind, bool]]:
    """Yield each injected fault's kind, and whether it was detected."""
    sites = choose_sites(clip.clean, clip.height, site_count, seed)
    for index, frames in extract_excerpts(sample_frames(clip.video, scorer.preset.frame_pixels), sites):
        site, offset_seconds = sites[index], frames[0].seconds
        candidates = [pixels for label, pixels in crops if label != site.subject.label]
        if candidates:
            replacement = candidates[derive_seed(seed, index) % len(candidates)]
        else:  # the footage has only one class: flip a crop, and permute its channels
            replacement = np.roll(crops[0][1][::-1], 1, axis=2)
        for kind in FAULT_KINDS:
            result = scorer.score_frames(inject_fault(frames, site, kind, replacement), clip.name)
            if kind == "drift":
                yield kind, _has_identity_drift(result, site, offset_seconds)
            else:
                yield kind, _has_event(result, site, offset_seconds, kind)


def _find_site_trajectories(
    result: ScoredVideo, site: InjectionSite, offset_seconds: float
) -> Iterator[Trajectory]:
    """Yield the excerpt's trajectories that overlap the site's subject near the time of the fault."""
    for trajectory in result.trajectories:
        nearest = np.abs(trajectory.times + offset_seconds - site.seconds).argmin()
        box = trajectory.boxes[nearest]
        expected = site.subject.interpolate_box(trajectory.times[nearest] + offset_seconds)
        if compute_intersections(box, expected) > 0.5 * min(compute_areas(box), compute_areas(expected)):
            yield trajectory


def _has_event(result: ScoredVideo, site: InjectionSite, offset_seconds: float, kind: FaultKind) -> bool:
    track_ids = {trajectory.id for trajectory in _find_site_trajectories(result, site, offset_seconds)}
    max_delay = TOLERANCE_SECONDS + (SWAP_SECONDS if kind == "swap" else 0)
    return any(
        event.track in track_ids
        and -TOLERANCE_SECONDS <= event.seconds + offset_seconds - site.seconds <= max_delay
        for event in result.score.events
    )


def _has_identity_drift(result: ScoredVideo, site: InjectionSite, offset_seconds: float) -> bool:
    (start, end), subject = site.span, site.subject
    baseline = compute_end_to_end_distance(
        subject.embeddings[(start <= subject.times) & (subject.times <= end)]
    )
    return any(
        compute_end_to_end_distance(trajectory.embeddings) > MIN_DRIFT_RATIO * baseline
        for trajectory in _find_site_trajectories(result, site, offset_seconds)
    )
