"""Expanding a path, a directory or a glob into a list of videos."""

import glob
import logging
import os
from pathlib import Path

from dynsc.errors import DynscError
from dynsc.video.images import (
    IMAGE_SUFFIXES,
    get_natural_sort_key,
    is_animation,
    list_images,
    list_visible_entries,
)

VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".webm", ".mkv", ".avi", ".gif", ".apng", ".npy")
UNSUPPORTED_SUFFIXES = (".flv", ".wmv", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".ogv", ".3gp", ".mxf")


def find_videos(pattern: str) -> list[str]:
    """An existing path is never treated as a glob. A missing file is returned, and fails when opened."""
    if os.path.isdir(pattern):  # noqa: PTH112 (Path takes an empty name for the current directory)
        return [str(path) for path in list_videos(Path(pattern))]
    if os.path.lexists(pattern) or glob.escape(pattern) == pattern:
        return [pattern]
    matches = [Path(match) for match in glob.glob(os.path.expanduser(pattern), recursive=True)]  # noqa: PTH111, PTH207
    videos = dict.fromkeys(
        video for match in sorted(matches, key=get_natural_sort_key) for video in _search_path(match)
    )
    if not videos:
        has_images = any(match.suffix.lower() in IMAGE_SUFFIXES for match in matches)
        raise DynscError(
            f"no videos match {pattern}" + ("; for frames, name their directory" if has_images else "")
        )
    return [str(path) for path in videos]


def list_videos(directory: Path) -> list[Path]:
    """List videos recursively, in natural order. A directory with only several images is one video."""
    if not directory.is_dir():
        raise DynscError(f"{directory} is not a directory")
    videos = _search_path(directory)
    if not videos:
        raise DynscError(
            f"no videos in {directory}: it has no {', '.join(VIDEO_SUFFIXES)} or directory of frames"
        )
    return videos


def _search_path(path: Path, ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    """`ancestors` holds the directories being searched, so that a link back to one is not followed."""
    if not path.is_dir():
        if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
            logging.getLogger(__name__).warning("Skipping %s: unsupported format; convert it to mp4.", path)
        return [path] if path.suffix.lower() in VIDEO_SUFFIXES or is_animation(path) else []
    if path.resolve() in ancestors:
        return []
    ancestors |= {path.resolve()}
    videos = [video for entry in list_visible_entries(path) for video in _search_path(entry, ancestors)]
    return [path] if all(video.is_dir() for video in videos) and len(list_images(path)) > 1 else videos
