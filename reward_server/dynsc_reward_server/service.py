"""What the protocols share: the admission queue, the scoring threads and the classification of errors."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from dynsc.client.retry import FAULT_HEADER
from dynsc.errors import VideoError, VideoTooLargeError, get_first_line
from dynsc.results import Score
from dynsc.rewards.scorer import Scorer
from dynsc.utils.device_faults import find_device_fault, is_transient
from dynsc.video.arrays import VideoArgumentError
from dynsc.video.clip import Video
from dynsc.video.sources import VideoSource
from dynsc_reward_server.admission import AdmissionQueue
from dynsc_reward_server.metrics import ServerMetrics
from dynsc_reward_server.settings import Lifecycle, ServerSettings

DEFAULT_THREAD_COUNT = 4
"""Videos are decoded and tracked while the models run, which keeps their batches full."""
MAX_RETRY_SECONDS = 30

logger = logging.getLogger(__name__)


class Service:
    def __init__(self, scorer: Scorer, settings: ServerSettings) -> None:
        self.scorer, self.settings = scorer, settings
        # Without a model to wait for, more threads would only contend for the GIL.
        self.thread_count = settings.threads or (DEFAULT_THREAD_COUNT if scorer.executors else 1)
        self.lifecycle = Lifecycle()
        self.admission_queue = AdmissionQueue(settings, self.lifecycle, self.get_retry_headers)
        self.metrics = ServerMetrics(self.admission_queue, scorer.executors)
        self.unpacked_bodies = asyncio.Semaphore(self.thread_count + 1)
        self._pool = ThreadPoolExecutor(self.thread_count, "dynsc-score")
        self._scoring_slots = asyncio.Semaphore(
            self.thread_count + 1
        )  # one more, so that no thread waits for the loop
        self._last_scoring_seconds = 0.0

    def get_retry_headers(self) -> dict[str, str]:
        return {"Retry-After": str(min(math.floor(self._last_scoring_seconds) + 1, MAX_RETRY_SECONDS))}

    async def score_video(
        self,
        request: Request,
        open_source: Callable[[], VideoSource],
        name: str,
        *,
        is_in_memory: bool = False,
        **options: Any,
    ) -> tuple[int, Score]:
        """Return an HTTP status and a score, which may be a failure. Only a transient error raises a 503.

        `open_source` runs on a thread, unless `is_in_memory`. `options` go to `Scorer.score_frames`.
        """
        try:
            # Before queuing, so that an oversized video is rejected at once.
            source = (
                open_source() if is_in_memory else await asyncio.to_thread(_open_and_check_size, open_source)
            )
            is_queued = self._scoring_slots.locked()
            async with self._scoring_slots:
                if is_queued and await request.is_disconnected():
                    raise ClientDisconnect
                scoring = self._pool.submit(self._score_source, source, name, options)
                status, score = 200, await asyncio.wrap_future(scoring)
        except ClientDisconnect:
            raise
        except Exception as error:
            status, cause = self._classify_error(error)
            score = Score.from_error(name, cause, self.scorer.fingerprint)
        self.metrics.videos.labels(score.status).inc()
        return status, score

    def _classify_error(self, error: Exception) -> tuple[int, str]:
        """The status and the message of a failed score. Raises a 503 if the video is not the cause."""
        if not self.lifecycle.device_fault and (fault := find_device_fault(error)):
            logger.error("CUDA fault", exc_info=error)
            self.lifecycle.device_fault = fault
        self.check_device()
        if isinstance(error, VideoError | VideoArgumentError):
            return get_error_status(error), str(error)
        if is_transient(error):
            raise self.create_unavailable_error(error) from error
        logger.error("scoring failed", exc_info=error)
        # With overcommit, an allocation fails only if it alone exceeds the host's memory, as it would again.
        status = 413 if isinstance(error, MemoryError) else 500
        return status, f"scoring raised {type(error).__name__}: {get_first_line(error)}"

    def check_device(self) -> None:
        """Raise a 503 after a CUDA fault. Clients wait for a restart, unless none will come."""
        if fault := self.lifecycle.device_fault:
            headers = self.get_retry_headers() if self.lifecycle.exits_on_fault else {FAULT_HEADER: "device"}
            raise HTTPException(503, str(fault), headers)

    def create_unavailable_error(self, error: Exception) -> HTTPException:
        logger.error("the server can't score", exc_info=error)
        return HTTPException(
            503, f"the server can't score now: {get_first_line(error)}", self.get_retry_headers()
        )

    def _score_source(self, source: VideoSource, name: str, options: dict[str, Any]) -> Score:
        if self.lifecycle.device_fault:
            raise self.lifecycle.device_fault
        start = time.monotonic()
        score = self.scorer.score_frames(source, name, **options).score
        self._last_scoring_seconds = time.monotonic() - start
        self.metrics.scoring_seconds.observe(self._last_scoring_seconds)
        return score


def get_error_status(error: Exception) -> int:
    return 413 if isinstance(error, VideoTooLargeError) else 422


def _open_and_check_size(open_source: Callable[[], VideoSource]) -> VideoSource:
    source = open_source()
    if not isinstance(source, Video):
        source.check_size()
    return source
