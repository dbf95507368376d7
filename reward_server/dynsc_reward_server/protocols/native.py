"""dynsc's native protocol: one video per request."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from numpy.lib.format import MAGIC_PREFIX

from dynsc.client.reward_client import TERMS_HEADER
from dynsc.client.upload import VIDEO_LIMITS
from dynsc.errors import VideoError
from dynsc.results import Score
from dynsc.rewards.weights import DEFAULT_TERMS
from dynsc.video.sources import open_video, read_array
from dynsc_reward_server.service import Service

DEFAULT_VIDEO_NAME = "upload"
FILE_BODY = {
    "required": True,
    "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
}
ERROR_RESPONSES = {
    408: ("The upload was too slow. Send it again.", "the upload fell 10 s behind the minimum rate"),
    413: ("Past a limit.", "the video has more than 4,000 frames"),
    422: ("Bad input.", "the file is empty"),
    429: ("The queue is full. Retry after Retry-After seconds.", "the queue is full"),
    500: ("Scoring this video raised an error.", "scoring raised ZeroDivisionError: division by zero"),
    503: ("A resource is exhausted. Retry after Retry-After seconds.", "CUDA out of memory"),
}
"""By status: a description, and an example of the `error` field."""


def _describe_errors(fingerprint: str) -> dict[int | str, dict[str, Any]]:
    """Without an example, the interactive page would show the schema's first status, which is `scored`."""
    return {
        status: {
            "model": Score,
            "description": description,
            "content": {
                "application/json": {"example": Score.from_error(DEFAULT_VIDEO_NAME, error, fingerprint)}
            },
        }
        for status, (description, error) in ERROR_RESPONSES.items()
    }


def create_router(service: Service) -> APIRouter:
    router, scorer = APIRouter(), service.scorer

    @router.get("/v1/preset")
    async def preset(response: Response) -> dict[str, str | bool | list[str]]:
        response.headers[TERMS_HEADER] = scorer.terms.fingerprint
        return {
            "preset": scorer.fingerprint,
            "calibrated": scorer.preset.calibrated,
            "terms": scorer.terms.names,
        }

    @router.post(
        "/v1/score",
        response_model=Score,
        responses=_describe_errors(scorer.fingerprint),
        openapi_extra={"requestBody": FILE_BODY},
    )
    async def score(
        request: Request,
        fps: Annotated[float | None, Query(description="Needed for a .npy body.")] = None,
        name: Annotated[str, Query(description="Returned as `video`.")] = DEFAULT_VIDEO_NAME,
        prompt: Annotated[str | None, Query(description="For the terms that need one.")] = None,
        terms: Annotated[str, Query(description="With weights, as in `dynsc,motion=0.5`.")] = DEFAULT_TERMS,
        embeddings: Annotated[bool, Query(description="Add the `appearance` vector.")] = False,
        paths: Annotated[bool, Query(description="Add each track's boxes.")] = False,
    ) -> Response:
        """The body is a video file, or an RGB array (uint8, or floats in [0, 1]) in .npy form."""
        weights = scorer.terms.select_terms(terms, prompted=prompt is not None)
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise VideoError("send the video itself as the body, not a form (curl --data-binary @FILE)")
        async with service.admission_queue.receive_body(request) as body:
            # A small array needs no decoding, and writing it to disk would dominate the request.
            buffered = body.get_buffered_bytes()
            is_in_memory = buffered.startswith(MAGIC_PREFIX)
            status, result = await service.score_video(
                request,
                lambda: open_video(
                    read_array(buffered) if is_in_memory else body.write_to_disk(), fps, VIDEO_LIMITS
                ),
                name,
                is_in_memory=is_in_memory,
                embeddings=embeddings,
                paths=paths,
                prompt=prompt,
                terms=weights,
            )
        headers = {TERMS_HEADER: scorer.terms.fingerprint}
        return Response(result.model_dump_json(), status, headers, "application/json")

    return router
