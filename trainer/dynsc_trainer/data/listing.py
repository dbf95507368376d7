"""Listing the videos and captions of a directory or a table, without opening any video."""

import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unicodedata import normalize

from dynsc.errors import DynscError
from dynsc.prompts import collapse_whitespace
from dynsc.utils.tables import (
    CAPTION,
    OTHER_TABLES,
    TABLE_SUFFIXES,
    open_text,
    read_table,
    resolve_relative_path,
)
from dynsc.video.images import list_visible_entries
from dynsc.video.search import list_videos

SIDECAR_SUFFIXES = (".txt", ".caption")
METADATA_FILES = ("metadata.csv", "metadata.jsonl")
"""A directory with one of these tables, as the Hugging Face hub lays them out, is read through it."""
VIDEO_LIST, CAPTION_LISTS = "videos.txt", ("prompts.txt", "prompt.txt", "captions.txt")
"""Parallel lists, as CogVideoX's and finetrainers' data sets have them."""
REQUIRED_COLUMNS = {
    "video": ("path", "file", "file_name", "filename", "file_path", "video_path", "media_path"),
    "caption": CAPTION,
}
OPTIONAL_COLUMNS = {
    "start": ("start_seconds", "start_time"),
    "end": ("end_seconds", "end_time"),
    "source": ("source_video",),
}
TIME_PATTERN = re.compile(
    r"(?:(?:(\d+):)?(\d+):)?((?:\d*\.\d+|\d+(?:,(?!\d{3}\b)\d+)?)(?:[eE][-+]?\d\d?)?) ?s?"
)
"""A comma before three digits could be a decimal point or not, so it does not match."""

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class VideoEntry:
    path: Path
    caption: str
    start: float = 0.0
    end: float = math.inf
    """The part of the video to use, in seconds after its first frame."""
    source: str = ""
    """Entries with one source are held out together. Without one, the file is its own source."""


def list_footage(data: str, default_caption: str | None) -> list[VideoEntry]:
    """Return the entries of the directory or table `data`.

    A video without a caption gets `default_caption`. If that is None, `DynscError` is raised.
    """
    path = Path(data).expanduser()
    if not data or not path.exists():
        raise DynscError(f"no data at '{data}': expected a directory of videos, a table or builtin:shapes")
    path = next((path / name for name in METADATA_FILES if (path / name).is_file()), path)
    if path.is_dir():
        raw_entries = _list_directory(path)
    elif path.suffix.lower() in (*TABLE_SUFFIXES, *OTHER_TABLES):
        raw_entries = _read_caption_table(path)
    else:
        raise DynscError(
            f"data '{data}' is neither a directory of videos nor a csv, tsv, json or jsonl table"
        )
    entries = [replace(entry, caption=collapse_whitespace(entry.caption)) for entry in raw_entries]
    if not entries:
        raise DynscError(f"{path} lists no videos")
    uncaptioned_paths = [entry.path for entry in entries if not entry.caption]
    if uncaptioned_paths and default_caption is None:
        raise DynscError(
            f"{len(uncaptioned_paths)} of {len(entries)} videos in {path} have no caption, such as "
            f"{uncaptioned_paths[0]}; caption them (in a directory, with a .txt of the same name), "
            "or set the stage's footage.default_caption"
        )
    # Equivalent Unicode spellings name one source, or its clips could be on both sides of the split.
    sources = {normalize("NFKC", source): source for source in sorted({entry.source for entry in entries})}
    return [
        replace(
            entry,
            caption=entry.caption or default_caption or "",
            source=sources[normalize("NFKC", entry.source)],
        )
        for entry in entries
    ]


def _list_directory(directory: Path) -> Iterator[VideoEntry]:
    """A video's own caption file takes precedence over the tables in its directory and those above."""
    list_files = cache(lambda parent: {path.name.casefold(): path for path in sorted(parent.iterdir())})
    read_captions = cache(lambda parent: _read_directory_captions(list_files(parent)))
    searched_directories: set[Path] = set()
    sidecars = set()
    for video in list_videos(directory):
        if sidecar := _find_sidecar(video, list_files):
            sidecars.add(sidecar)
            with open_text(sidecar) as file:
                yield VideoEntry(video, file.read())
            continue
        directories = [parent for parent in video.parents if parent.is_relative_to(directory)]
        keys = _normalize_path(video), _normalize_path(video.parent / video.stem)
        rows = next(
            filter(None, (read_captions(parent).get(key) for parent in directories for key in keys)), []
        )
        if not rows:
            searched_directories.update(directories)
        yield from [replace(row, path=video) for row in rows] or [VideoEntry(video, "")]
    if candidates := [
        str(path)
        for parent in sorted(searched_directories)
        for path in list_visible_entries(parent)
        if path.suffix.lower() in (*SIDECAR_SUFFIXES, *TABLE_SUFFIXES, *OTHER_TABLES) and path not in sidecars
    ]:
        logger.warning(
            "Some videos in %s have no caption. If %s holds them, give it as the stage's data, as a table "
            "with the columns video and caption.",
            directory,
            " or ".join(candidates[:5]),
        )


def _find_sidecar(video: Path, list_files: Callable[[Path], dict[str, Path]]) -> Path | None:
    for name in (stem + suffix for stem in (video.name, video.stem) for suffix in SIDECAR_SUFFIXES):
        if case_insensitive_match := list_files(video.parent).get(name.casefold()):
            exact = video.parent / name
            return exact if exact.exists() else case_insensitive_match
    return None


def _read_directory_captions(files: Mapping[str, Path]) -> dict[str, list[VideoEntry]]:
    """Return the rows of a directory's caption table or parallel lists, by normalized video path."""
    sources: dict[Path, list[VideoEntry]] = {}
    for name, path in files.items():
        if name in CAPTION_LISTS and VIDEO_LIST in files:
            sources[path] = list(_read_parallel_lists(files[VIDEO_LIST], path))
        elif path.suffix.lower() in TABLE_SUFFIXES and path.stem.casefold() == "captions":
            sources[path] = list(_read_caption_table(path))
        elif path.suffix.lower() in TABLE_SUFFIXES and path.stem.casefold() in ("metadata", "dataset"):
            with suppress(DynscError):  # it may describe something else; the caller's warning names it
                sources[path] = list(_read_caption_table(path))
    rows: dict[str, list[VideoEntry]] = {}
    origins: dict[str, Path] = {}
    for source, entries in sources.items():
        for entry in entries:
            key = _normalize_path(entry.path)
            if origins.setdefault(key, source) != source:
                raise DynscError(f"{origins[key]} and {source} both have a caption for {key}; keep one")
            rows.setdefault(key, []).append(entry)
    return rows


def _normalize_path(path: Path) -> str:
    """Return an absolute NFC path, because macOS decomposes accents in file names."""
    return normalize("NFC", os.path.normpath(path.absolute()))


def _read_parallel_lists(video_list: Path, caption_list: Path) -> Iterator[VideoEntry]:
    with open_text(video_list) as video_file, open_text(caption_list) as caption_file:
        videos, captions = (file.read().rstrip().split("\n") for file in (video_file, caption_file))
    if len(videos) != len(captions):
        raise DynscError(
            f"{video_list} has {len(videos)} lines and {caption_list} has {len(captions)}; "
            "expected one caption for each video, on the same line"
        )
    for line_number, (video, caption) in enumerate(zip(videos, captions, strict=True), 1):
        if video.strip():
            yield VideoEntry(resolve_relative_path(video_list, video.strip()), caption)
        elif caption.strip():
            raise DynscError(f"{video_list}, line {line_number}: no video for that line of {caption_list}")


def _read_caption_table(table: Path) -> Iterator[VideoEntry]:
    for location, cells in read_table(table, REQUIRED_COLUMNS, OPTIONAL_COLUMNS):
        row_location = f"{table}, {location}"
        if not cells["video"]:
            raise DynscError(f"{row_location}: the row names no video")
        start, end = _parse_seconds(cells["start"] or "0", row_location), math.inf
        if cells["end"] and (end := _parse_seconds(cells["end"], row_location)) <= start:
            raise DynscError(f"{row_location}: the end, {cells['end']}, is not after the start")
        yield VideoEntry(
            resolve_relative_path(table, cells["video"]),
            cells["caption"],
            start,
            end,
            cells["source"].casefold(),
        )


def _parse_seconds(cell: str, row_location: str) -> float:
    match = TIME_PATTERN.fullmatch(cell)
    if not match:
        raise DynscError(f"{row_location}: '{cell}' is not a time; write it as 75.5, 1:15.5 or 0:01:15.5")
    hours, minutes, seconds = (float(part.replace(",", ".")) for part in match.groups("0"))
    return 3600 * hours + 60 * minutes + seconds
