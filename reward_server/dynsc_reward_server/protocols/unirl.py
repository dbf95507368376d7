"""The protocol of UniRL's reward service."""

import base64
from functools import partial
from pathlib import Path

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from dynsc.client.upload import VIDEO_LIMITS
from dynsc.errors import VideoError
from dynsc.results import Score
from dynsc.video.sources import VideoSource, open_video
from dynsc_reward_server.protocols.batches import (
    BatchEntry,
    BatchRequest,
    describe_json_body,
    get_video_paths,
    receive_batch,
    score_entries,
)
from dynsc_reward_server.service import Service


class Turn(BaseModel):
    text: str
    video_b64: str | None = Field(None, description="A video file.")
    video_path: str | None = Field(None, description="Always refused.")

    def write_video(self, path: Path) -> str | None:
        """Write the video to `path`, or return an error message."""
        if self.video_path is not None:
            return "this server opens no paths; send video_b64"
        if self.video_b64 is None:
            return "the last turn has no video_b64; set input_kind: video"
        try:
            path.write_bytes(base64.b64decode(self.video_b64))
        except ValueError as error:
            return f"video_b64 is not base64 ({error})"
        return None


class ScoreItem(BaseModel):
    history: list[Turn] = Field(min_length=1, fail_fast=True, description="The last turn is scored.")
    required_rewards: list[str] = Field(fail_fast=True)


class ScoreRequest(BatchRequest):
    requests: list[ScoreItem] = Field(fail_fast=True)

    def unpack_videos(self, directory: Path) -> list[BatchEntry]:
        return [
            BatchEntry(path, item.history[-1].text, item.required_rewards, item.history[-1].write_video(path))
            for path, item in zip(get_video_paths(directory, len(self.requests)), self.requests, strict=True)
        ]


class ScoreReply(BaseModel):
    results: list[dict[str, dict[str, float]]]
    errors: list[dict[str, str]]


def create_router(service: Service) -> APIRouter:
    router, registry = APIRouter(tags=["UniRL"]), service.scorer.terms

    @router.get("/rewards")
    async def rewards() -> dict[str, list[str]]:
        return {"rewards": registry.names}

    @router.post("/score", openapi_extra=describe_json_body("/score", ScoreRequest))
    async def score_batch(request: Request) -> ScoreReply:
        """Each reward that an item asks for is in its `results` or else in its `errors`."""
        async with receive_batch(service, request, ScoreRequest) as entries:
            requested_terms = [dict.fromkeys(entry.terms, 1.0) for entry in entries]
            weights = [registry.select_terms(terms, prompted=True) for terms in requested_terms]

            async def score_entry(index: int) -> Score:
                entry, terms = entries[index], weights[index]
                open_source = partial(_open_entry, entry)
                _, result = await service.score_video(
                    request, open_source, "video", prompt=entry.prompt, terms=terms
                )
                return result

            scores = await score_entries(service, request, len(requested_terms), score_entry)
        reply = ScoreReply(results=[], errors=[])
        for names, result in zip(requested_terms, scores, strict=True):
            # One value for each reward, since the client may take the first, the mean or the largest.
            values = zip(names, result.rewards.values(), strict=False)
            reply.results.append({name: {"score": value} for name, value in values})
            reply.errors.append(dict.fromkeys(names, result.error) if result.error else {})
        return reply

    return router


def _open_entry(entry: BatchEntry) -> VideoSource:
    if entry.error:
        raise VideoError(entry.error)
    return open_video(entry.file, limits=VIDEO_LIMITS)
