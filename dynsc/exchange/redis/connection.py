"""A Redis connection that tolerates outages, and omits its password from every message."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from dynsc.errors import DynscError, get_first_line

PASSWORD_VARIABLE = "DYNSC_REDIS_PASSWORD"
STARTUP_TIMEOUT_SECONDS = 15.0
"""Until the first successful command."""
OUTAGE_TIMEOUT_SECONDS = 600.0
"""After it."""
SOCKET_TIMEOUT_SECONDS = 10.0
POLL_SECONDS = 0.25

logger = logging.getLogger(__name__)


class RedisConnection:
    def __init__(self, url: str) -> None:
        """A password in `url` takes precedence over DYNSC_REDIS_PASSWORD."""
        try:
            parts = urlsplit(url)
            if "@" in parts.path + parts.query + parts.fragment:
                raise ValueError  # the parsed host is part of the password
            self.client: Any = redis.Redis.from_url(
                url,
                password=os.environ.get(PASSWORD_VARIABLE) or None,
                protocol=2,
                decode_responses=True,
                socket_timeout=SOCKET_TIMEOUT_SECONDS,
                socket_connect_timeout=SOCKET_TIMEOUT_SECONDS,
                retry=Retry(NoBackoff(), 0),  # repeating XADD or XREADGROUP is not idempotent
            )
            self.client.connection_pool.connection_class(**self.client.connection_pool.connection_kwargs)
        except (ValueError, TypeError):  # fmt: skip
            raise DynscError(
                "the Redis address must look like redis://[:PASSWORD@]HOST:PORT; "
                f"percent-encode the password's punctuation, or put the password in {PASSWORD_VARIABLE}"
            ) from None
        self.address = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self.is_connected = False
        """Whether the last attempt reached Redis."""
        self._timeout, self._outage_start = STARTUP_TIMEOUT_SECONDS, 0.0

    def wait_until_connected(self) -> None:
        while not self.is_connected:
            with self.suppress_outage():
                self.client.ping()

    @contextmanager
    def suppress_outage(self) -> Iterator[None]:
        """Suppress connection errors, for the caller to retry, until the outage exceeds its timeout."""
        try:
            yield
        except redis.AuthenticationError:
            raise DynscError(
                f"Redis at {self.address} rejected the password; set it in the URL or in {PASSWORD_VARIABLE}"
            ) from None
        except (redis.ConnectionError, redis.TimeoutError) as error:
            self._record_failure(get_first_line(error))
        except redis.RedisError as error:
            raise DynscError(f"Redis at {self.address} refused a command: {get_first_line(error)}") from error
        else:
            self.record_success()

    def record_success(self) -> None:
        """End the current outage, if any."""
        if self._outage_start:
            logger.info("Connected to Redis at %s.", self.address)
        self.is_connected, self._timeout, self._outage_start = True, OUTAGE_TIMEOUT_SECONDS, 0.0

    def _record_failure(self, cause: str) -> None:
        self.is_connected = False
        if not self._outage_start:
            self._outage_start = time.monotonic()
            logger.info("Waiting up to %g s for Redis at %s.", self._timeout, self.address)
        if time.monotonic() - self._outage_start > self._timeout:
            raise DynscError(f"no response from Redis at {self.address} for {self._timeout:g} s: {cause}")
        time.sleep(POLL_SECONDS)


@contextmanager
def suppress_missing_stream() -> Iterator[None]:
    """Suppress the error of a missing stream or consumer group, as after a restart of Redis."""
    try:
        yield
    except redis.ResponseError as error:
        if not any(
            marker in str(error) for marker in ("NOGROUP", "UNBLOCKED", "no such key", "key to exist")
        ):
            raise
