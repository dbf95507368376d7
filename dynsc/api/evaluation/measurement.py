"""Filling video records from the cache, and computing what the cache lacks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict

from dynsc.api.arguments import ProgressFactory
from dynsc.api.evaluation.cache import ResultCache, compute_key, hash_video
from dynsc.api.evaluation.records import VideoDetails, VideoRecord
from dynsc.api.evaluation.resampling import ResampledVideo, VideoInfo
from dynsc.api.evaluation.workers import DevicePool, DeviceWorker, MeasureJob
from dynsc.errors import DynscError, VideoError
from dynsc.results import Score
from dynsc.video.arrays import VideoArgumentError


def hash_videos(records: Sequence[VideoRecord], fps: float | None) -> None:
    """Set the `frames` of each record that has a file. `fps` is for inputs without a frame rate."""
    for record in records:
        if record.path:
            input_fps = fps if record.path.is_dir() or record.path.suffix.lower() == ".npy" else None
            try:
                if record.path.is_fifo():
                    raise VideoError("a pipe can't be read twice; save the video to a file")
                record.frames = ResampledVideo(record.path, hash_video(record.path), input_fps)
            except FileNotFoundError:
                record.mark_unscored("missing", "no such file")
            except (OSError, VideoError) as error:
                record.mark_unscored("failed", str(getattr(error, "strerror", error)).lower())


def probe_videos(records: Sequence[VideoRecord], cache: ResultCache, open_progress: ProgressFactory) -> None:
    """Set the `info` of each record with `frames`, by decoding the video unless the cache has it."""
    pending = []
    for record in records:
        if record.frames:
            key = compute_key("info", record.frames.identity)
            if stored := cache.read(key):
                record.info = VideoInfo(stored["frame_count"], stored["fps"], tuple(stored["size"]))
            else:
                pending.append((record, record.frames, key))
    if not pending:
        return
    with open_progress(len(pending)) as on_progress:
        for index, (record, frames, key) in enumerate(pending, start=1):
            try:
                record.info = VideoInfo.from_frames(frames)
                cache.write(key, asdict(record.info))
            except (VideoError, VideoArgumentError) as error:
                record.mark_unscored("failed", str(error))
            on_progress(index, "videos read")


def score_records(
    records: Sequence[VideoRecord], pool: DevicePool, cache: ResultCache, open_progress: ProgressFactory
) -> int:
    """Set the score of each record with `frames`, and return how many were computed. No failure is cached."""
    videos = [(record, record.frames) for record in records if record.frames and not record.problem]
    if not videos:
        return 0
    fingerprint = pool.get_fingerprint()
    require_same_preset(records, fingerprint)
    waiting: dict[str, list[VideoRecord]] = defaultdict(list)
    jobs: dict[str, ResampledVideo] = {}
    for record, frames in videos:
        key = compute_key("score", frames.identity, fingerprint, pool.is_remote)
        if stored := cache.read(key):
            _set_score(
                record, Score.model_validate(stored["score"]), VideoDetails.model_validate(stored["details"])
            )
        else:
            waiting[key].append(record)
            jobs[key] = frames
    if not jobs:
        return 0
    keys = list(jobs)
    with open_progress(len(jobs)) as on_progress:
        on_progress(0, "videos scored")
        results = pool.run_jobs(DeviceWorker.score_video, list(jobs.values()))
        for count, (index, (score, details)) in enumerate(results, start=1):
            if score.status != "failed":
                cache.write(
                    keys[index], {"score": score.model_dump(mode="json"), "details": details.model_dump()}
                )
            for record in waiting[keys[index]]:
                _set_score(record, score, details)
            on_progress(count, "videos scored")
    return len(jobs)


def _set_score(record: VideoRecord, score: Score, details: VideoDetails) -> None:
    record.score, record.details = score.model_copy(update={"video": str(record.path)}), details
    if score.status == "failed":
        record.mark_unscored("failed", str(score.error))


def require_same_preset(records: Sequence[VideoRecord], fingerprint: str | None = None) -> str | None:
    """Return the fingerprint that all scores share, which must be `fingerprint` if that is given."""
    owner = "the scorer"
    for record in records:
        if record.score and fingerprint is None:
            fingerprint, owner = record.score.preset, record.model
        if record.score and record.score.preset != fingerprint:
            raise DynscError(
                f"scores from different presets can't be compared: {record.model} has {record.score.preset}, "
                f"and {owner} has {fingerprint}"
            )
    return fingerprint


def measure_records(
    records: Sequence[VideoRecord],
    fingerprints: Mapping[str, str],
    prompt_measures: Sequence[str],
    pool: DevicePool,
    cache: ResultCache,
    open_progress: ProgressFactory,
) -> int:
    """Set the whole-frame measures of each record with `frames`, and return how many videos were computed.

    Args:
        fingerprints: The fingerprint of each measure, by name.
        prompt_measures: The measures that depend on the prompt.
    """
    pending, jobs = [], []
    for record in records:
        if not record.frames or record.problem:
            continue
        missing_keys = {}
        for name, fingerprint in fingerprints.items():
            prompt = record.prompt if name in prompt_measures else None
            key = compute_key(name, record.frames.identity, fingerprint, prompt)
            if stored := cache.read(key):
                record.measures |= stored
            else:
                missing_keys[name] = key
        if missing_keys:
            pending.append((record, missing_keys))
            jobs.append(MeasureJob(record.frames, record.prompt, tuple(missing_keys)))
    if not jobs:
        return 0
    with open_progress(len(jobs)) as on_progress:
        on_progress(0, "videos measured")
        for count, (index, values) in enumerate(pool.run_jobs(DeviceWorker.measure_video, jobs), start=1):
            record, keys = pending[index]
            if isinstance(values, VideoError):
                record.mark_unscored("failed", str(values))
            else:
                record.measures |= values
                for name, key in keys.items():
                    cache.write(key, {name: values[name]})
            on_progress(count, "videos measured")
    return len(jobs)
