"""The FastAPI application: routes, probes and error handlers."""

from collections.abc import Mapping

from anyio import BrokenWorkerProcess
from fastapi import Depends, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, RedirectResponse
from fastapi_offline import FastAPIOffline
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect

from dynsc.client.retry import FAULT_HEADER
from dynsc.errors import VideoError
from dynsc.results import Score
from dynsc.rewards.scorer import Scorer
from dynsc.rewards.weights import TermError
from dynsc.video.arrays import VideoArgumentError
from dynsc_reward_server.auth import TokenAuth
from dynsc_reward_server.protocols import flow_factory, native, unirl
from dynsc_reward_server.service import Service, get_error_status
from dynsc_reward_server.settings import ServerSettings


def create_app(scorer: Scorer, token: str | None = None, settings: ServerSettings | None = None) -> FastAPI:
    service, auth = Service(scorer, settings or ServerSettings()), TokenAuth(token)
    # ReDoc is off because it loads a logo from another host.
    app = FastAPIOffline(title="dynsc reward server", redoc_url=None)
    app.state.lifecycle = service.lifecycle
    app.add_middleware(service.metrics.wrap_app)
    auth_dependencies = [Depends(auth)]
    for protocol in (native, flow_factory, unirl):
        app.include_router(protocol.create_router(service), dependencies=auth_dependencies)
    _add_error_handlers(app, service)

    @app.get("/", include_in_schema=False)
    async def redirect_to_docs() -> RedirectResponse:
        return RedirectResponse("docs")

    @app.get("/health")
    async def health(request: Request) -> dict[str, object]:
        """Needs no token. UniRL checks its rewards against `rewards`, which only a token's holder sees."""
        service.check_device()
        if not auth.is_authorized(request):
            return {"status": "ok"}
        return {"status": "ok", "rewards": {name: ["ready"] for name in scorer.terms.names}}

    @app.get("/ready")
    async def ready() -> dict[str, str]:
        """503 while the queue is full, or after a CUDA fault. Needs no token."""
        service.check_device()
        if service.admission_queue.is_full:
            raise HTTPException(503, "the queue is full", service.get_retry_headers())
        return {"status": "ready"}

    @app.get("/metrics", dependencies=auth_dependencies, response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def _add_error_handlers(app: FastAPI, service: Service) -> None:
    """Each error is returned in the format of its route's protocol."""

    def create_error_response(
        request: Request, status: int, cause: str, headers: Mapping[str, str] | None = None
    ) -> Response:
        path = request.scope["path"]
        body = {"error" if path == "/compute" else "detail": cause}
        if path == "/v1/score" and status != 401:
            name = request.query_params.get("name", native.DEFAULT_VIDEO_NAME)
            body = Score.from_error(name, cause, service.scorer.fingerprint).model_dump()
        return JSONResponse(body, status, headers)

    @app.exception_handler(HTTPException)
    async def handle_http_error(request: Request, error: HTTPException) -> Response:
        return create_error_response(request, error.status_code, error.detail, error.headers)

    @app.exception_handler(VideoError)
    @app.exception_handler(VideoArgumentError)
    async def handle_video_error(request: Request, error: Exception) -> Response:
        return create_error_response(request, get_error_status(error), str(error))

    @app.exception_handler(TermError)
    async def handle_term_error(request: Request, error: TermError) -> Response:
        return create_error_response(request, 422, str(error), {FAULT_HEADER: "terms"})

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        locations = [
            ".".join(map(str, each["loc"])).removeprefix("query.") or "body" for each in error.errors()
        ]
        causes = [
            f"{location}: {each['msg']}" for location, each in zip(locations, error.errors(), strict=True)
        ]
        return create_error_response(request, 422, "; ".join(causes))

    @app.exception_handler(ClientDisconnect)
    async def handle_disconnect(request: Request, error: ClientDisconnect) -> Response:
        return Response(status_code=499)

    @app.exception_handler(OSError)
    @app.exception_handler(MemoryError)
    @app.exception_handler(BrokenWorkerProcess)
    async def handle_resource_error(request: Request, error: Exception) -> Response:
        return await handle_http_error(request, service.create_unavailable_error(error))
