"""Training rollouts that are kept for viewing: the best and the worst of a group, every few updates."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Literal

from dynsc.results import Score
from dynsc.runs.layout import StageDirectory
from dynsc.runs.summary import VersionedDocument
from dynsc.utils.files import remove_path, write_atomically

MAX_PREVIEW_BYTES = 10**9
"""Per stage. The first and the latest preview are kept even if they exceed it."""
DOCUMENT_NAME = "preview.json"

PreviewSide = Literal["best", "worst"]


class RolloutPreview(VersionedDocument):
    update: int
    """Counted from the stage's start."""
    prompt: str
    best: Score
    worst: Score


def get_preview_video(stage: StageDirectory, update: int, side: PreviewSide) -> Path:
    return stage.previews / f"{update:08d}" / f"{side}.mp4"


def _list_preview_directories(stage: StageDirectory) -> list[Path]:
    return sorted(stage.previews.glob("[0-9]" * 8))


def list_rollout_previews(stage: StageDirectory) -> list[RolloutPreview]:
    """Return the stage's previews, oldest first. The trainer may delete one at any time."""
    previews = []
    for directory in _list_preview_directories(stage):
        with suppress(FileNotFoundError):
            previews.append(RolloutPreview.read(directory / DOCUMENT_NAME))
    return previews


def save_rollout_preview(stage: StageDirectory, preview: RolloutPreview, best: Path, worst: Path) -> None:
    """Store `preview` with copies of the videos `best` and `worst`, within `MAX_PREVIEW_BYTES`.

    Previews of this update or a later one predate a resume, and are deleted.
    """
    directory = get_preview_video(stage, preview.update, "best").parent
    for stale in _list_preview_directories(stage):
        if stale.name >= directory.name:
            remove_path(stale)
    with write_atomically(directory) as temporary_directory:
        preview.write(temporary_directory / DOCUMENT_NAME)
        shutil.copyfile(best, temporary_directory / "best.mp4")
        shutil.copyfile(worst, temporary_directory / "worst.mp4")
    _evict_previews(stage)


def _evict_previews(stage: StageDirectory) -> None:
    """Delete the preview with the closest neighbors first, so that the rest span the stage evenly."""
    directories = _list_preview_directories(stage)
    sizes = {directory: sum(file.stat().st_size for file in directory.iterdir()) for directory in directories}
    while len(directories) > 2 and sum(map(sizes.__getitem__, directories)) > MAX_PREVIEW_BYTES:
        updates = [int(directory.name) for directory in directories]
        index = min(range(1, len(updates) - 1), key=lambda index: updates[index + 1] - updates[index - 1])
        remove_path(directories.pop(index))
