"""`compare_videos`: the paired comparison of two sets of videos, scored as in `evaluate_models`."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dynsc.api.arguments import ProgressFactory
from dynsc.api.evaluation.cache import ResultCache
from dynsc.api.evaluation.measurement import hash_videos, require_same_preset, score_records
from dynsc.api.evaluation.records import VideoRecord, format_names
from dynsc.api.evaluation.statistics import compare_pairs
from dynsc.api.evaluation.video_sets import assign_keys_by_name, read_video_set
from dynsc.api.evaluation.workers import DevicePool
from dynsc.api.scoring import ScorerOptions
from dynsc.errors import DynscError
from dynsc.metrics.gain import Comparison
from dynsc.utils.progress import log_progress

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ComparisonResult:
    comparison: Comparison
    """Its `base` is A, and its `trained` is B."""
    preset: str
    """The fingerprint of the scores."""
    only_a: list[str]
    only_b: list[str]
    """The names that have no counterpart in the other directory."""
    failed: dict[str, str]
    """The error of each video that could not be scored, by path."""


def compare_videos(
    a: str | Path,
    b: str | Path,
    *,
    preset: str | Path | None = None,
    detector: str | None = None,
    embedder: str | None = None,
    classes: str | Sequence[str] | None = None,
    fps: float | None = None,
    server: str | None = None,
    device: str = "auto",
    cache_directory: str | Path | None = None,
    open_progress: ProgressFactory = log_progress,
) -> ComparisonResult:
    """Return how B differs from A. Each is a directory of videos or a score file. Pairing is by name.

    Unlike in `evaluate_models`, which documents the other arguments, videos are not resampled, and scores
    are cached only if `cache_directory` is given.
    """
    pairs, only_a, only_b = pair_by_name(Path(a), Path(b))
    if not pairs:
        raise DynscError(f"no video in {a} has the name of one in {b} (such as {only_a[0]} and {only_b[0]})")
    for path, names in ((a, only_a), (b, only_b)):
        if names:
            logger.warning("only in %s, so left out: %s", path, format_names(names))

    records = [record for pair in pairs for record in pair]
    hash_videos(records, fps)
    with DevicePool(ScorerOptions(preset, server, device, fps, detector, embedder, classes)) as pool:
        score_records(
            records, pool, ResultCache(Path(cache_directory) if cache_directory else None), open_progress
        )
    failed = {
        str(each.path or Path(each.model, each.name)): str(each.error) for each in records if each.problem
    }
    for name, error in failed.items():
        logger.error("%s: %s", name, error)
    fingerprint = require_same_preset(records)
    return ComparisonResult(compare_pairs(pairs), str(fingerprint), only_a, only_b, failed)


def pair_by_name(a: Path, b: Path) -> tuple[list[tuple[VideoRecord, VideoRecord]], list[str], list[str]]:
    """Return the pairs, and the names that are only in A and only in B."""
    sides = [read_video_set(str(path), path) for path in (a, b)]
    assign_keys_by_name(sides)
    left, right = ({record.key: record for record in side} for side in sides)
    return (
        [(record, right[key]) for key, record in left.items() if key in right],
        [record.name for key, record in left.items() if key not in right],
        [record.name for key, record in right.items() if key not in left],
    )
