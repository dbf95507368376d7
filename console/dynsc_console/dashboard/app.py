"""The dashboard's HTTP routes."""

import asyncio
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, FastAPI, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, PlainTextResponse, RedirectResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from dynsc.errors import DynscError
from dynsc.runs.rollout_previews import PreviewSide
from dynsc.utils.terminal import escape_control_characters
from dynsc_console.dashboard import samples
from dynsc_console.dashboard.charts import build_charts
from dynsc_console.dashboard.pages import find_recipe_differences, render_page
from dynsc_console.dashboard.previews import PreviewCache, render_stored_tracks
from dynsc_console.dashboard.prometheus import RunStateCollector
from dynsc_console.dashboard.run_index import NotFoundError, RunIndex
from dynsc_console.dashboard.runs import RunSnapshot
from dynsc_console.dashboard.security import SecurityMiddleware

MAX_COMPARED_RUNS = 8
EVENTS_DIFFER_HEADER = "Dynsc-Events-Differ"
"""Set on a video whose drawn events are not the ones that the run stored."""
CLIENT_CLOSED_STATUS = 499

RunNames = Annotated[list[str], Query(alias="run", default_factory=list)]


def create_app(
    directories: Sequence[Path], token: str | None = None, preset: str | None = None, device: str = "cpu"
) -> FastAPI:
    """Return the dashboard's application.

    Args:
        directories: Run directories, or directories that contain them.
        token: The password of every route but `/health`. Without one, only loopback host names are served.
        preset: The preset that finds the tracks to draw, if not each run's own.
        device: The device of that preset's models.
    """
    run_index, app = RunIndex(directories), FastAPI(openapi_url=None)
    app.add_middleware(SecurityMiddleware, token)
    app.include_router(_create_page_router(run_index))
    app.include_router(_create_data_router(run_index, PreviewCache(preset, device)), prefix="/data")
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    app.mount("/report", StaticFiles(packages=[("dynsc_console.report", "templates")]))
    app.mount("/plotly", StaticFiles(packages=[("plotly", "package_data")]))

    @app.get("/health")
    async def get_health() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics")
    def get_metrics() -> Response:
        return Response(generate_latest(RunStateCollector(run_index)), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(DynscError)
    @app.exception_handler(OSError)
    def handle_error(request: Request, error: Exception) -> Response:
        status_code = 404 if isinstance(error, NotFoundError) else 422
        message = escape_control_characters(str(error))
        if request.scope["path"].startswith("/data/"):
            return PlainTextResponse(message, status_code)
        return render_page("error", status_code, message=message)

    return app


def _read_selected_runs(run_index: RunIndex, names: list[str]) -> list[RunSnapshot]:
    names = list(dict.fromkeys(names))
    if not 0 < len(names) <= MAX_COMPARED_RUNS:
        raise DynscError(f"select 1 to {MAX_COMPARED_RUNS} runs to compare, not {len(names)}")
    return [run_index.read_run(name) for name in names]


def _create_page_router(run_index: RunIndex) -> APIRouter:
    router = APIRouter()

    @router.get("/")
    def get_run_list_page() -> Response:
        if run_index.is_single_run and (names := run_index.list_names()):
            return RedirectResponse(f"run?{urlencode({'run': names[0]})}")
        runs, errors = run_index.read_all_runs()
        runs.sort(key=lambda run: run.is_finished)
        return render_page("runs", runs=runs, errors=errors, roots=list(map(str, run_index.roots)))

    @router.get("/run")
    def get_run_page(run: str = "") -> Response:
        return render_page("run", run=run_index.read_run(run), is_single_run=run_index.is_single_run)

    @router.get("/compare")
    def get_comparison_page(names: RunNames) -> Response:
        runs = _read_selected_runs(run_index, names)
        return render_page("compare", runs=runs, differences=find_recipe_differences(runs))

    return router


def _create_data_router(run_index: RunIndex, previews: PreviewCache) -> APIRouter:
    router, scoring_lock = APIRouter(), asyncio.Lock()

    @router.get("/charts")
    def get_charts(names: RunNames, first: float = -math.inf, last: float = math.inf) -> Response:
        return JSONResponse(build_charts(_read_selected_runs(run_index, names), (first, last)))

    @router.get("/pairs")
    def get_pairs(run: str, stage: str, order: samples.SortOrder = "stored") -> Response:
        return JSONResponse(samples.list_report_pairs(run_index.read_run(run), stage, order))

    @router.get("/rollouts")
    def get_rollouts(run: str) -> Response:
        return JSONResponse(samples.list_rollout_pairs(run_index.read_run(run)))

    @router.get("/rollout-video")
    def get_rollout_video(
        run: str, stage: str, update: int, side: PreviewSide, tracks: bool = False
    ) -> Response:
        path, score = samples.get_rollout_video(run_index.read_run(run), stage, update, side)
        return Response(render_stored_tracks(path, score if tracks else None), media_type="video/mp4")

    @router.get("/video")
    async def get_video(
        request: Request, run: str, stage: str, index: int, side: samples.ReportSide, tracks: bool = False
    ) -> Response:
        def render_video() -> Response:
            snapshot = run_index.read_run(run)
            path, score = samples.get_report_video(snapshot, stage, index, side)
            preview = previews.get_annotated(path, snapshot.recipe) if tracks else previews.get_plain(path)
            headers = {EVENTS_DIFFER_HEADER: "1"} if tracks and preview.events != score.events else {}
            return Response(preview.mp4, headers=headers, media_type="video/mp4")

        if not tracks:
            return await run_in_threadpool(render_video)
        async with scoring_lock:  # score one video at a time, and skip requests canceled while queued
            if await request.is_disconnected():
                return Response(status_code=CLIENT_CLOSED_STATUS)
            return await run_in_threadpool(render_video)

    return router
