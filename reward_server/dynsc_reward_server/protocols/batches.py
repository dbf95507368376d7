"""Receiving and scoring JSON bodies that contain several videos."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

from anyio import TemporaryDirectory, to_process, to_thread
from fastapi import HTTPException, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from dynsc.results import Score
from dynsc_reward_server.admission import BUFFER_BYTES
from dynsc_reward_server.service import Service

MAX_JSON_BYTES = 640 * 2**20
"""Unlike a video, a JSON body is parsed in memory."""
MAX_VIDEOS = 16_384
"""UniRL sends all of a rank's rollouts in one request."""
MAX_VALUES = 2_000_000
"""A body of tiny values grows by dozens of times when parsed. Base64 contains no counted delimiter."""
THREAD_BYTES, THREAD_VALUES = 2**23, 200_000
"""Parsing holds the GIL, which blocks every response, so a larger body is parsed in a subprocess."""


class BatchEntry(NamedTuple):
    """One video of a body."""

    file: Path
    prompt: str
    terms: Sequence[str] = ()
    error: str | None = None
    """Why `file` was not written."""


class BatchRequest(BaseModel):
    @abstractmethod
    def unpack_videos(self, directory: Path) -> list[BatchEntry]:
        """Write each video to one of `get_video_paths(directory, ...)`."""


def get_video_paths(directory: Path, video_count: int) -> list[Path]:
    if video_count > MAX_VIDEOS:
        raise HTTPException(413, f"the body has more than {MAX_VIDEOS:,} videos")
    return [directory / str(index) for index in range(video_count)]


@asynccontextmanager
async def receive_batch(
    service: Service, request: Request, model: type[BatchRequest]
) -> AsyncIterator[list[BatchEntry]]:
    """Yield the entries of the request body. A semaphore limits how many bodies are unpacked at once."""
    async with service.admission_queue.receive_body(request, MAX_JSON_BYTES) as body:
        path = await asyncio.to_thread(body.write_to_disk)
        value_count = await asyncio.to_thread(_count_values, path)
        async with service.unpacked_bodies, TemporaryDirectory(prefix="dynsc-") as directory:
            runner = to_process if body.size > THREAD_BYTES or value_count > THREAD_VALUES else to_thread
            yield await runner.run_sync(_parse_and_unpack, path, model, Path(directory))


def _count_values(body: Path) -> int:
    values = 0
    with body.open("rb") as file:
        while chunk := file.read(BUFFER_BYTES):
            values += sum(chunk.count(delimiter) for delimiter in (b",", b"[", b"{"))
            if values > MAX_VALUES:
                raise HTTPException(413, f"the body has more than {MAX_VALUES:,} JSON values")
    return values


def _parse_and_unpack(body: Path, model: type[BatchRequest], directory: Path) -> list[BatchEntry]:
    try:
        batch = model.model_validate_json(body.read_bytes())
    except ValidationError as error:
        raise RequestValidationError(error.errors(include_input=False)[:3]) from None
    return batch.unpack_videos(directory)


async def score_entries(
    service: Service, request: Request, count: int, score_entry: Callable[[int], Awaitable[Score]]
) -> list[Score]:
    """Score `count` entries with bounded concurrency, so that a long batch does not starve other requests."""
    indices, scores = iter(range(count)), {}

    async def score_remaining() -> None:
        for index in indices:
            if await request.is_disconnected():  # its retry would otherwise queue behind this batch
                raise ClientDisconnect
            scores[index] = await score_entry(index)

    for outcome in await asyncio.gather(
        *(score_remaining() for _ in range(service.thread_count)), return_exceptions=True
    ):
        if outcome is not None:
            raise outcome
    return [scores[index] for index in range(count)]


def describe_json_body(path: str, model: type[BaseModel]) -> dict[str, Any]:
    """Return the OpenAPI description of a body that its route parses itself."""
    schema_path = f"#/paths/{path.replace('/', '~1')}/post/requestBody/content/application~1json/schema"
    schema = model.model_json_schema(ref_template=schema_path + "/$defs/{model}")
    return {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
