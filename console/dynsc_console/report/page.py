"""The report of `dynsc score --report`: one HTML file that needs no network."""

import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from dynsc.errors import VideoError
from dynsc.perception.presets import Preset
from dynsc.results import Score
from dynsc.rewards.tracking_score import ScoredVideo
from dynsc.video.sources import open_video
from dynsc_console.report.section import VideoSection, build_section
from dynsc_console.report.templating import create_environment

logger = logging.getLogger(__name__)


class Report:
    """The videos of a report. A failed video has no section."""

    def __init__(self, media_directory: Path, fps: float | None) -> None:
        self._media_directory, self._fps = media_directory, fps
        self.entries: list[tuple[Score, VideoSection | None]] = []

    def add_video(self, scored: ScoredVideo) -> None:
        """Read the file `scored.score.video` again, and render its section."""
        score, section = scored.score, None
        if score.status != "failed":
            output_directory = Path(tempfile.mkdtemp(dir=self._media_directory))
            try:
                section = build_section(scored, open_video(score.video, self._fps), output_directory)
            except VideoError as error:
                message = f"scored, but could not be read again to be drawn: {error}"
                score = Score.from_error(score.video, message)
                logger.warning("%s: %s", score.video, message)
        self.entries.append((score, section))


@contextmanager
def open_report(file: TextIO, preset: Preset, fps: float | None) -> Iterator[Report]:
    """Yield an empty report, and stream its page to `file` when the block ends.

    Args:
        fps: The frame rate of videos that are stored without one.
    """
    with tempfile.TemporaryDirectory(prefix="dynsc-") as media_directory:
        report = Report(Path(media_directory), fps)
        yield report
        rewards = [-math.inf if score.reward is None else score.reward for score, _ in report.entries]
        worst_first = sorted(range(len(rewards)), key=rewards.__getitem__)
        template = create_environment().get_template("page.html")
        file.writelines(template.generate(entries=report.entries, worst_first=worst_first, preset=preset))
