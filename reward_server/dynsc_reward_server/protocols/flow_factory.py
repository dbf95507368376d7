"""The protocol of Flow-Factory's remote reward models."""

from functools import partial
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request
from pydantic import BaseModel, Field

from dynsc.client.upload import VIDEO_LIMITS
from dynsc.results import Score
from dynsc.video.images import Base64Image, ImageSequence
from dynsc_reward_server.admission import BUFFER_BYTES
from dynsc_reward_server.protocols.batches import (
    BatchEntry,
    BatchRequest,
    describe_json_body,
    get_video_paths,
    receive_batch,
    score_entries,
)
from dynsc_reward_server.service import Service

MISSING_FPS = (
    "the generator's frame rate is required: start dynsc serve with --fps, or post to /compute?fps=N"
)


class ComputeRequest(BatchRequest):
    prompt: list[str] = Field(fail_fast=True)
    video: list[list[str]] | None = Field(None, description="video[sample][frame] is a base64 PNG.")

    def unpack_videos(self, directory: Path) -> list[BatchEntry]:
        """Each file has a line for each frame."""
        # Flow-Factory shows `error` only on a 200. It takes any other status for a lost connection.
        if self.video is None:
            raise HTTPException(200, 'no video was sent; set required_fields = ("prompt", "video")')
        if len(self.video) != len(self.prompt):
            raise HTTPException(200, f"there are {len(self.video)} videos but {len(self.prompt)} prompts")
        paths = get_video_paths(directory, len(self.video))
        for path, frames in zip(paths, self.video, strict=True):
            with path.open("wb") as file:
                file.writelines(frame.encode().replace(b"\n", b"") + b"\n" for frame in frames)
        return list(map(BatchEntry, paths, self.prompt))


class ComputeReply(BaseModel):
    rewards: list[float | None] | None = None
    error: str | None = None


def create_router(service: Service) -> APIRouter:
    router, settings = APIRouter(tags=["Flow-Factory"]), service.settings
    service.scorer.terms.select_terms(settings.terms, prompted=True)

    @router.post(
        "/compute",
        response_model_exclude_none=True,
        openapi_extra=describe_json_body("/compute", ComputeRequest),
    )
    async def compute(
        request: Request,
        fps: Annotated[
            float | None, Query(description="Required unless the server has --fps.")
        ] = settings.fps,
        terms: Annotated[str, Query(description="With weights, as in `dynsc,motion=0.5`.")] = settings.terms,
    ) -> ComputeReply:
        """One reward for each video. If any can't be scored, the reply has only `error`, with status 200."""
        weights = service.scorer.terms.select_terms(terms, prompted=True)
        async with receive_batch(service, request, ComputeRequest) as entries:
            if fps is None:
                return ComputeReply(error=MISSING_FPS)

            async def score_entry(index: int) -> Score:
                entry = entries[index]
                open_source, name = partial(_open_entry, entry.file, fps), f"video {index}"
                _, result = await service.score_video(
                    request, open_source, name, prompt=entry.prompt, terms=weights
                )
                return result

            scores = await score_entries(service, request, len(entries), score_entry)
        if errors := [f"{each.video}: {each.error}" for each in scores if each.status == "failed"]:
            return ComputeReply(error="; ".join(errors))
        return ComputeReply(rewards=[each.reward for each in scores])

    return router


def _open_entry(path: Path, fps: float) -> ImageSequence:
    with path.open("rb", BUFFER_BYTES) as lines:
        images = [Base64Image(str(number), line.decode()) for number, line in enumerate(lines)]
    return ImageSequence(images, fps, VIDEO_LIMITS)
