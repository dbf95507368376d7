"""The report of `dynsc train --dry-run`: one HTML file with the measurements and the annotated rollouts."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from dynsc.results import Score
from dynsc.utils.files import write_atomically
from dynsc.video.sources import open_video
from dynsc_console.formatting.plan import format_bytes, format_seconds
from dynsc_console.report.overlay import annotate_frames, read_track_paths, write_annotated_video
from dynsc_console.report.templating import create_environment

if TYPE_CHECKING:
    from dynsc_trainer.dry_run import DryRunResult


def write_dry_run_page(result: "DryRunResult") -> None:
    """Write `result.page_path`. Tracks are drawn from the scores that training received."""
    environment = create_environment()
    environment.filters |= {"format_bytes": format_bytes, "format_seconds": format_seconds}
    with tempfile.TemporaryDirectory(prefix="dynsc-") as media_directory:
        scores = [rollout.score for stage in result.report.stages for rollout in stage.rollouts]
        media = {
            score.video: _render_media(score, result.directory, Path(media_directory)) for score in scores
        }
        page = environment.get_template("dry_run.html").generate(report=result.report, media=media)
        with write_atomically(result.page_path) as path, path.open("w", encoding="utf-8") as file:
            file.writelines(page)


def _render_media(score: Score, report_directory: Path, media_directory: Path) -> tuple[Path, Path]:
    """Return the paths of the annotated video and of its middle frame."""
    source, tracks = report_directory / score.video, read_track_paths(score)
    video_path = media_directory / source.name
    poster_path = video_path.with_suffix(".jpg")
    write_annotated_video(video_path, open_video(source), tracks, score.events)
    middle_seconds = (score.duration_seconds or 0) / 2
    poster = min(open_video(source), key=lambda frame: abs(frame.seconds - middle_seconds))
    [annotated] = annotate_frames([poster], tracks, score.events)
    Image.fromarray(annotated.pixels).save(poster_path, quality=80)
    return video_path, poster_path
