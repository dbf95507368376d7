"""`dynsc score`."""

__lazy_modules__ = [
    "dynsc.api.scoring",
    "dynsc.results",
    "dynsc.rewards.tracking_score",
    "dynsc.video.arrays",
    "dynsc.video.search",
    "dynsc_console.formatting.output_files",
    "dynsc_console.formatting.tables",
    "dynsc_console.report.page",
]

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from dynsc.api.scoring import ScorerOptions, open_scorer
from dynsc.errors import DynscError
from dynsc.results import Score
from dynsc.rewards.tracking_score import ScoredVideo
from dynsc.utils.terminal import print_error, print_line
from dynsc.video.arrays import VideoArgumentError
from dynsc.video.search import find_videos
from dynsc_console.commands.options import Classes, Detector, Device, Embedder, Fps, PresetName, Server
from dynsc_console.formatting.output_files import open_output, write_scores_csv
from dynsc_console.formatting.tables import print_score
from dynsc_console.report.page import open_report


def run_command(
    paths: Annotated[
        list[str], typer.Argument(help="Videos, directories of videos or of frames, or quoted globs.")
    ],
    preset: PresetName = None,
    detector: Detector = None,
    embedder: Embedder = None,
    classes: Classes = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per video.")] = False,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write one row per video.")] = None,
    report: Annotated[
        Path | None, typer.Option(metavar="FILE.html", help="Also write a page that shows tracks and events.")
    ] = None,
    fps: Fps = None,
    server: Server = None,
    device: Device = "auto",
) -> None:
    """Score videos. The exit status is 1 if any could not be scored."""
    options = ScorerOptions(preset, server, device, fps, detector, embedder, classes)
    if not server:
        options.resolve_preset()  # raises for invalid options before any output path is checked
    if report and server:
        raise DynscError("--report needs the subjects' boxes, which a server does not send; drop --server")
    if report and csv and report.resolve() == csv.resolve():
        raise DynscError(f"--csv and --report both name {csv}")
    videos, scores = [video for path in paths for video in find_videos(path)], []
    with ExitStack() as stack:
        csv_file = stack.enter_context(open_output(csv, "--csv", videos)) if csv else None
        page = None
        if report:
            report_file = stack.enter_context(open_output(report, "--report", videos))
            page = stack.enter_context(open_report(report_file, options.resolve_preset(), fps))
        scorer = stack.enter_context(open_scorer(options))
        for video in videos:
            try:
                scored = scorer.score_file(video)
            except VideoArgumentError as error:  # --fps is missing, which only some inputs need
                scored = ScoredVideo(Score.from_error(video, str(error)), [], 0.0)
            scores.append(scored.score)
            _print_result(scored.score, as_json=as_json)
            if page:
                page.add_video(scored)
        if csv_file:
            write_scores_csv(csv_file, scores)
    for title, path in (("Table", csv), ("Report", report)):
        if path and not as_json:
            print_line(f"{title}: {path}")
    if any(score.status == "failed" for score in scores):
        raise typer.Exit(1)


def _print_result(score: "Score", *, as_json: bool) -> None:
    if score.status == "failed":
        print_error(f"{score.video}: {score.error}")
    if as_json:
        print(json.dumps(score.model_dump(exclude={"appearance", "paths"})), flush=True)
    elif score.status != "failed":
        print_score(score)
