"""Detecting a stalled run, with a timeout that adapts to the intervals between its progress events."""

import time
from collections.abc import Callable

from dynsc.runs.status import MIN_STALL_TIMEOUT_SECONDS

FIRST_UPDATE_TIMEOUT_SECONDS = 3600.0
"""Before a stage's first update, its duration is unknown."""
STALL_TIMEOUT_FACTOR = 3


class StallDetector:
    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        self._clock = clock
        self.begin_stage()

    def begin_stage(self) -> None:
        self.progress_time = self._stage_start_time = self._clock()
        self._longest_interval, self._has_updated = 0.0, False

    def record_progress(self, *, is_update: bool = False) -> None:
        now = self._clock()
        self._longest_interval, self.progress_time = (
            max(self._longest_interval, now - self.progress_time),
            now,
        )
        self._has_updated |= is_update

    @property
    def timeout(self) -> float:
        if self._has_updated:
            return max(MIN_STALL_TIMEOUT_SECONDS, STALL_TIMEOUT_FACTOR * self._longest_interval)
        return max(FIRST_UPDATE_TIMEOUT_SECONDS, self.progress_time - self._stage_start_time)
