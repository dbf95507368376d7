"""The whole-frame columns of an evaluation: per-video measures, and FVD and IS over sets of videos."""

__lazy_modules__ = ["dynsc.whole_frame.distribution", "dynsc.whole_frame.scorer"]

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from dynsc.api.arguments import ProgressFactory
from dynsc.api.evaluation.cache import ResultCache
from dynsc.api.evaluation.measurement import hash_videos, measure_records, probe_videos
from dynsc.api.evaluation.records import VideoRecord
from dynsc.api.evaluation.resampling import CommonFormat
from dynsc.api.evaluation.results import LengthSection, TableCell, TableColumn
from dynsc.api.evaluation.video_sets import read_video_set
from dynsc.api.evaluation.workers import DevicePool
from dynsc.api.scoring import ScorerOptions
from dynsc.errors import DynscError
from dynsc.whole_frame.distribution import (
    FVD_TITLE,
    INCEPTION_SCORE_TITLE,
    compute_fvd,
    compute_inception_score,
)
from dynsc.whole_frame.measures import DEFAULT_MEASURES, MEASURES, VIDEO_FEATURES, WholeFrameModels
from dynsc.whole_frame.scorer import WholeFrameScorer

WEIGHTLESS_MEASURES = ("temporal_flickering", "motion_smoothness", "dynamic_degree")

logger = logging.getLogger(__name__)


class WholeFrameEvaluation:
    def __init__(
        self,
        options: ScorerOptions,
        measures: str | Sequence[str] | None,
        reference: str | Path | None,
        models: WholeFrameModels | None,
    ) -> None:
        """Check the arguments, and load nothing. `evaluate_models` documents them."""
        measure_names = _select_measures(measures, options)
        self.names = [*measure_names, *([VIDEO_FEATURES] if reference else [])]
        self.models = models or WholeFrameModels()
        self.columns = [
            TableColumn(name=name, title=MEASURES[name].title, group="whole_frame", better="higher")
            for name in measure_names
        ]
        self.distribution_columns = (
            [
                TableColumn(name="fvd", title=FVD_TITLE, group="whole_frame", better="lower"),
                TableColumn(
                    name="inception_score", title=INCEPTION_SCORE_TITLE, group="whole_frame", better="higher"
                ),
            ]
            if reference
            else []
        )
        self._options = options
        self._reference_videos = read_video_set("reference", Path(reference)) if reference else []
        self._reference_by_length: dict[float | None, list[VideoRecord]] = {}

    def _create_scorer(self) -> "WholeFrameScorer":
        return WholeFrameScorer(self.names, self._options.device.split(",")[0].strip(), self.models)

    def require_weights(self) -> None:
        if self.names:
            self._create_scorer().load_models()

    def measure_videos(
        self,
        records: Sequence[VideoRecord],
        formats: Mapping[float | None, CommonFormat | None],
        pool: DevicePool,
        cache: ResultCache,
        open_progress: ProgressFactory,
    ) -> int:
        """Measure `records` and the reference videos, and return how many were not in the cache."""
        if not self.names:
            return 0
        scorer = self._create_scorer()
        fingerprints = {name: scorer.get_fingerprint(name) for name in self.names}
        prompt_measures = [name for name, measure in MEASURES.items() if measure.needs_prompt]
        count = measure_records(records, fingerprints, prompt_measures, pool, cache, open_progress)
        if self._reference_videos:
            hash_videos(self._reference_videos, self._options.fps)
            probe_videos(self._reference_videos, cache, open_progress)
            self._reference_by_length = {
                key: self._resample_reference(each) for key, each in formats.items() if each
            }
            videos = [video for group in self._reference_by_length.values() for video in group]
            features_only = {VIDEO_FEATURES: fingerprints[VIDEO_FEATURES]}
            count += measure_records(videos, features_only, (), pool, cache, open_progress)
        return count

    def _resample_reference(self, common: CommonFormat) -> list[VideoRecord]:
        videos = []
        for video in self._reference_videos:
            if video.frames and video.info and video.info.count_frames_at(common.fps) >= common.frame_count:
                frames = replace(video.frames, target=common.get_target(video.info))
                videos.append(replace(video, frames=frames, measures={}))
            else:
                reason = video.error or f"it is shorter than {common.duration_seconds:.2f} s"
                logger.warning("the reference video %s is left out: %s", video.path, reason)
        return videos

    def add_distribution_cells(
        self, section: LengthSection, models: Mapping[str, Sequence[VideoRecord]]
    ) -> None:
        """Add FVD and IS to each row. They depend on the set's size, so they get no interval and no rank."""
        reference = _get_features(self._reference_by_length.get(section.seconds, ()))
        for row in section.rows if self.distribution_columns else ():
            records = [
                each for each in models[row.model] if row.scenario in (None, each.scenario) and each.score
            ]
            features, prompt_count = _get_features(records), len({each.cluster for each in records})
            values = {
                "fvd": compute_fvd(features, reference),
                "inception_score": compute_inception_score(features),
            }
            for name, value in values.items():
                counts = {"video_count": len(features), "prompt_count": prompt_count}
                row.cells[name] = (
                    None if value is None else TableCell.model_validate({"mean": value} | counts)
                )


def _get_features(records: Sequence[VideoRecord]) -> list[Any]:
    return [features for record in records if (features := record.measures.get(VIDEO_FEATURES))]


def _select_measures(measures: str | Sequence[str] | None, options: ScorerOptions) -> list[str]:
    """By default, a preset that needs no weights gets only the measures that need none."""
    if measures is None:
        needs_weights = options.server or options.resolve_preset().has_neural_detector
        return list(DEFAULT_MEASURES if needs_weights else WEIGHTLESS_MEASURES)
    if not options.server:
        options.resolve_preset()  # raises for an invalid preset before anything is written
    if measures in ("all", "none"):
        return list(DEFAULT_MEASURES) if measures == "all" else []
    names = [name.strip() for name in (measures.split(",") if isinstance(measures, str) else measures)]
    for name in names:
        if name not in MEASURES:
            raise DynscError(
                f"--measures has no '{name}'; expected all, none, or some of {', '.join(MEASURES)}"
            )
    return list(dict.fromkeys(names))
