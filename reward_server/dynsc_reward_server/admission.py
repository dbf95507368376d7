"""Admission control: the bounded request queue, with bodies spooled to disk."""

import asyncio
import math
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO, Self

from fastapi import HTTPException, Request

from dynsc.errors import VideoTooLargeError
from dynsc_reward_server.settings import Lifecycle, ServerSettings

BUFFER_BYTES = 2**20


class SpooledBody:
    """A request body. `add_chunk` only buffers, so the event loop may call it. `write_to_disk` blocks."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._chunks: list[bytes] = []
        self.size = self.buffered_size = 0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._file:  # deleting a large file is slow
            await asyncio.to_thread(self._file.close)

    def add_chunk(self, chunk: bytes) -> None:
        self._chunks.append(chunk)
        self.size, self.buffered_size = self.size + len(chunk), self.buffered_size + len(chunk)

    def get_buffered_bytes(self) -> bytes:
        """Return the whole body, or no bytes if it has been written to disk."""
        return b"" if self._file else b"".join(self._chunks)

    def write_to_disk(self) -> Path:
        self._file = self._file or tempfile.NamedTemporaryFile(prefix="dynsc-")  # noqa: SIM115 (see __aexit__)
        self._file.writelines(self._chunks)
        self._file.flush()
        self._chunks, self.buffered_size = [], 0
        return Path(self._file.name)


class AdmissionQueue:
    """Used from the event loop only."""

    def __init__(
        self, settings: ServerSettings, lifecycle: Lifecycle, get_retry_headers: Callable[[], dict[str, str]]
    ) -> None:
        self._settings, self._lifecycle, self._get_retry_headers = settings, lifecycle, get_retry_headers
        self.request_count = self.byte_count = 0

    @property
    def is_full(self) -> bool:
        return self.request_count >= self._settings.queue or self.byte_count >= self._settings.queue_bytes

    @asynccontextmanager
    async def receive_body(self, request: Request, max_size: float = math.inf) -> AsyncIterator[SpooledBody]:
        """Holds a queue slot until the block ends.

        Only received bytes count against `queue_bytes`, so a Content-Length alone blocks no other request.
        """
        declared_size, body = int(request.headers.get("content-length", 0)), SpooledBody()
        max_size = min(max_size, self._settings.body_bytes)
        self._check_capacity(declared_size, declared_size, max_size)
        if self.request_count >= self._settings.queue:
            raise self._create_queue_full_error()
        self.request_count += 1
        try:
            async with body:
                async for chunk in self._stream_at_minimum_rate(request):
                    self._check_capacity(body.size + len(chunk), len(chunk), max_size)
                    body.add_chunk(chunk)
                    self.byte_count += len(chunk)
                    if body.buffered_size > BUFFER_BYTES:
                        await asyncio.to_thread(body.write_to_disk)
                yield body
        finally:
            self.request_count, self.byte_count = self.request_count - 1, self.byte_count - body.size

    def _check_capacity(self, body_size: int, added_size: int, max_size: float) -> None:
        if body_size > max_size:
            raise VideoTooLargeError(f"the body has more than {max_size:,} bytes")
        if self.byte_count + added_size > self._settings.queue_bytes:
            raise self._create_queue_full_error()

    async def _stream_at_minimum_rate(self, request: Request) -> AsyncIterator[bytes]:
        """A token bucket of seconds: waiting for the client drains it, and bytes refill it until shutdown."""
        capacity, rate = self._settings.idle_seconds, self._settings.min_bytes_per_second
        remaining_seconds, chunks = capacity, request.stream()
        while True:
            start = time.monotonic()
            try:
                async with asyncio.timeout(remaining_seconds):
                    chunk = await anext(chunks, None)
            except TimeoutError:
                cause = f"the upload fell {capacity:g} s behind the minimum rate of {rate:,.0f} bytes/s"
                if self._lifecycle.is_stopping:
                    cause = "the server is shutting down, and the upload did not finish in time"
                raise HTTPException(408, cause, {"Connection": "close"}) from None
            if chunk is None:
                return
            refill_seconds = 0 if self._lifecycle.is_stopping else len(chunk) / rate
            remaining_seconds = min(remaining_seconds - (time.monotonic() - start) + refill_seconds, capacity)
            yield chunk

    def _create_queue_full_error(self) -> HTTPException:
        return HTTPException(429, "the queue is full", self._get_retry_headers())
