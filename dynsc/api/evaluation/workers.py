"""The work that needs a device: generating videos, scoring them, and their whole-frame measures."""

__lazy_modules__ = ["dynsc.api.generation", "dynsc.utils.devices", "dynsc.whole_frame.scorer"]

import multiprocessing
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from dynsc.api.arguments import ProgressFactory
from dynsc.api.evaluation.records import VideoDetails
from dynsc.api.evaluation.resampling import ResampledVideo
from dynsc.api.generation import generate_videos
from dynsc.api.scoring import LocalScorer, RemoteScorer, ScorerOptions, open_scorer
from dynsc.errors import DynscError, VideoError
from dynsc.metrics.consistency import compute_identity_drift
from dynsc.results import Event, Score
from dynsc.rewards.tracking_score import ScoredVideo
from dynsc.utils.devices import parse_devices
from dynsc.utils.progress import log_progress
from dynsc.video.encode import write_video
from dynsc.whole_frame.scorer import WholeFrameScorer

if TYPE_CHECKING:
    from dynsc.whole_frame.measures import WholeFrameModels

MAX_DRIFT_POINTS = 60
CONCURRENT_REQUESTS = 8
REMOTE_METHODS = ("get_fingerprint", "score_video")
"""With a reward server, these `DeviceWorker` methods need no device."""


@dataclass(frozen=True)
class MeasureJob:
    video: ResampledVideo
    prompt: str | None
    names: tuple[str, ...]


class DeviceWorker:
    """Holds the models of one device. Each is loaded on first use."""

    def __init__(
        self,
        options: ScorerOptions,
        measures: Sequence[str] = (),
        models: "WholeFrameModels | None" = None,
        open_progress: ProgressFactory = log_progress,
    ) -> None:
        self._options, self._measures, self._models = options, measures, models
        self._open_progress, self.resources = open_progress, ExitStack()

    @cached_property
    def _scorer(self) -> LocalScorer | RemoteScorer:
        return self.resources.enter_context(open_scorer(self._options))

    @cached_property
    def _whole_frame_scorer(self) -> "WholeFrameScorer":
        assert self._models
        return WholeFrameScorer(self._measures, self._options.device, self._models)

    def get_fingerprint(self, _: None) -> str:
        return self._scorer.fingerprint

    def generate_videos(self, arguments: dict[str, Any]) -> int:
        """Return the number of new videos."""
        options: dict[str, Any] = {"device": self._options.device, "open_progress": self._open_progress}
        return generate_videos(**arguments | options).generated_count

    def score_video(self, video: ResampledVideo) -> tuple[Score, VideoDetails]:
        name, scorer = str(video.path), self._scorer
        try:
            if isinstance(scorer, LocalScorer):
                scored = scorer.scorer.score_frames(video, name, embeddings=True, paths=True)
            else:
                scored = ScoredVideo(_request_score(scorer, video), [], 0.0)
        except VideoError as error:
            return Score.from_error(name, str(error)), VideoDetails()
        boxes = [_locate_event(event, scored.score) for event in scored.score.events]
        details = VideoDetails(identity_drift=_average_identity_drift(scored), event_boxes=boxes)
        return scored.score.model_copy(update={"paths": None}), details

    def measure_video(self, job: MeasureJob) -> dict[str, Any] | VideoError:
        try:
            return self._whole_frame_scorer.score_frames(job.video, job.prompt, job.names)
        except VideoError as error:
            return error


def _request_score(scorer: RemoteScorer, video: ResampledVideo) -> Score:
    with tempfile.TemporaryDirectory(prefix="dynsc-") as directory:
        path = video.path
        if video.target:
            path = Path(directory, "resampled.mp4")
            write_video(path, (frame.pixels for frame in video), video.target.fps, lossless=True)
        return scorer.client.score([path], video.input_fps, embeddings=True, paths=True)[0]


def _locate_event(event: Event, score: Score) -> tuple[float, float, float, float] | None:
    path = (score.paths or {}).get(event.track)
    if event.box or not path:
        return event.box
    return min(path, key=lambda timed_box: abs(timed_box[0] - event.seconds))[1:]


def _average_identity_drift(scored: ScoredVideo) -> list[tuple[float, float]]:
    """Return the mean over subjects in each time bin that has one. Bins depend only on the video's format."""
    drifts = (compute_identity_drift(each, scored.last_seconds) for each in scored.trajectories)
    curves = [drift for drift in drifts if drift is not None]
    if not curves or not scored.score.sampled_fps:
        return []
    # A curve has one point per two frames, so narrower bins would alternate between subjects.
    bin_seconds = max(2 / scored.score.sampled_fps, scored.last_seconds / MAX_DRIFT_POINTS)
    bins = (np.concatenate([curve.times for curve in curves]) / bin_seconds + 1e-6).astype(int)
    sums, counts = np.bincount(bins, np.concatenate([curve.distances for curve in curves])), np.bincount(bins)
    return [
        (
            round(min((index + 0.5) * bin_seconds, scored.last_seconds), 3),
            round(sums[index] / counts[index], 6),
        )
        for index in np.flatnonzero(counts).tolist()
    ]


_process_worker: DeviceWorker


def _start_process(options_queue: Any, measures: Sequence[str], models: "WholeFrameModels | None") -> None:
    global _process_worker
    _process_worker = DeviceWorker(options_queue.get(), measures, models)


def _run_in_process(method: Callable[..., Any], job: object) -> Any:
    return method(_process_worker, job)


class DevicePool:
    """Runs `DeviceWorker` methods: in this process for one device, and in a process each for several."""

    def __init__(
        self,
        options: ScorerOptions,
        measures: Sequence[str] = (),
        models: "WholeFrameModels | None" = None,
        open_progress: ProgressFactory = log_progress,
    ) -> None:
        self.is_remote = bool(options.server)
        self._worker = DeviceWorker(options, measures, models, open_progress)
        self._processes: Executor | None = None
        if "," in options.device:
            devices, context = parse_devices(options.device), multiprocessing.get_context("spawn")
            options_queue = context.SimpleQueue()
            for device in devices:
                options_queue.put(replace(options, device=device))
            arguments = options_queue, measures, models
            self._processes = ProcessPoolExecutor(len(devices), context, _start_process, arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._worker.resources.close()
        if self._processes:
            self._processes.shutdown(cancel_futures=True)

    def get_fingerprint(self) -> str:
        """Return the scores' fingerprint. It covers the weights, so a local scorer's models are loaded."""
        [(_, fingerprint)] = self.run_jobs(DeviceWorker.get_fingerprint, [None])
        return fingerprint

    def run_jobs[J, R](
        self, method: Callable[[DeviceWorker, J], R], jobs: Sequence[J]
    ) -> Iterator[tuple[int, R]]:
        """Yield each job's index and result, in the order of completion."""
        with ExitStack() as stack:
            if self.is_remote and method.__name__ in REMOTE_METHODS:
                threads = ThreadPoolExecutor(CONCURRENT_REQUESTS)
                stack.callback(threads.shutdown, wait=False, cancel_futures=True)
                futures = {threads.submit(method, self._worker, job): index for index, job in enumerate(jobs)}
            elif self._processes:
                submit = self._processes.submit
                futures = {submit(_run_in_process, method, job): index for index, job in enumerate(jobs)}
            else:
                yield from enumerate(method(self._worker, job) for job in jobs)
                return
            try:
                for future in as_completed(futures):
                    yield futures[future], future.result()
            except BrokenProcessPool as error:
                raise DynscError(
                    "a device's process ended unexpectedly: it ran out of memory, or the calling script "
                    "lacks an `if __name__ == '__main__'` guard; the same call resumes"
                ) from error
