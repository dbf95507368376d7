"""Retrying a request over several replicas, with failover, backoff and timeouts."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import httpx
import tenacity

from dynsc.client.load_balancer import LoadBalancer, Replica
from dynsc.errors import DynscError, get_first_line

TRANSIENT_STATUSES = (408, 429, 502, 503, 504)
FAULT_HEADER = "Dynsc-Fault"
"""`terms` or `device`, on an error that is not the video's and that no retry cures."""
COOLDOWN_SECONDS = 10
"""For this long, an unreachable replica is tried only after all others."""
BACKOFF = tenacity.wait_exponential(multiplier=0.25, max=4)

Request = Callable[[Replica], httpx.Response]


class ServerUnavailableError(DynscError):
    """No reward server responded. The video itself may be valid."""


@dataclass
class RetryPolicy:
    """The retry state of one request. An attempt tries each replica in turn, until one responds."""

    replicas: LoadBalancer
    max_attempts: int
    outage_timeout: float | None
    timeout: float
    on_outage: Callable[[], None]
    """Called before each retry at which no replica was merely busy."""
    should_stop: Callable[[], bool] = lambda: False
    _retry_after_seconds: float = 0.0
    _is_busy: bool = False
    _first_failure_time: float | None = None
    _outage_start: float | None = None

    def send_request(self, request: Request) -> tuple[Replica, httpx.Response]:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(ServerUnavailableError),
            stop=self._is_exhausted,
            wait=lambda state: max(BACKOFF(state), self._retry_after_seconds),
            before_sleep=lambda _: None if self._is_busy else self.on_outage(),
            reraise=True,
        )(self._try_replicas, request)

    def _try_replicas(self, request: Request) -> tuple[Replica, httpx.Response]:
        untried, causes = self.replicas.list_replicas(), []
        self._retry_after_seconds, self._is_busy = 0.0, False
        while untried:
            with self.replicas.acquire_replica(untried) as replica:
                untried.remove(replica)
                try:
                    response = request(replica)
                except httpx.TransportError as error:
                    replica.start_cooldown(COOLDOWN_SECONDS)
                    causes.append(f"no response from {replica.name}: {get_first_line(error)}")
                    continue
            if response.status_code not in TRANSIENT_STATUSES or FAULT_HEADER in response.headers:
                return replica, response
            self._record_rejection(replica, response)
            causes.append(
                f"{replica.name} returned HTTP {response.status_code}{_format_error_suffix(response)}"
            )
        raise ServerUnavailableError("; ".join(causes))

    def _record_rejection(self, replica: Replica, response: httpx.Response) -> None:
        retry_after = response.headers.get("Retry-After", "")
        seconds = min(int(retry_after), self.timeout) if retry_after.isdecimal() else 0
        replica.start_cooldown(seconds or COOLDOWN_SECONDS)
        # Jitter keeps clients that were rejected together from retrying together.
        self._retry_after_seconds = max(
            self._retry_after_seconds, seconds * random.SystemRandom().uniform(1, 1.25)
        )
        if response.status_code == httpx.codes.TOO_MANY_REQUESTS:
            self._outage_start, self._is_busy = None, True

    def _is_exhausted(self, state: tenacity.RetryCallState) -> bool:
        if self.should_stop():
            return True
        if self.outage_timeout is None:
            return state.attempt_number >= self.max_attempts
        now = time.monotonic()
        self._first_failure_time, self._outage_start = (
            self._first_failure_time or now,
            self._outage_start or now,
        )
        return now >= min(self._outage_start, self._first_failure_time + self.timeout) + self.outage_timeout


def _format_error_suffix(response: httpx.Response) -> str:
    try:
        return f": {response.json()['error']}"
    except (ValueError, KeyError, TypeError):  # fmt: skip
        return ""
