"""Scanning video files for cuts and damage. A scan is valid for any clip length, size and frame rate."""

from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from pydantic import BaseModel

from dynsc.config.sft import FootageConfig
from dynsc.errors import DynscError, VideoError
from dynsc.utils.files import write_text
from dynsc.video.cuts import THUMBNAIL_SIZE, CutDetector
from dynsc.video.decode import decode_frames, open_container
from dynsc.video.truncation import demux_complete
from dynsc_trainer.data.identity import FileIdentity, identify_file
from dynsc_trainer.data.prefetch import prefetch, report_progress

SCAN_FORMAT = 1
"""Part of each cached scan's file name. Increment it when the result of a scan changes."""
SCAN_JUMP_FRACTION = 0.0
"""Any jump is a cut: a missed one teaches subjects to jump, and a false one only costs a clip."""
MAX_LISTED_ERRORS = 5
SCAN_PREFETCH_DEPTH = 1024
"""Large enough that one long file does not leave the other threads idle."""


class VideoScan(BaseModel):
    borders: list[float] = []
    """The start of each shot and the end of the last, in seconds on the file's clock."""
    fps: float = 0.0
    fault: str | None = None
    """The decoding error, if the file is unreadable."""


def scan_file(path: Path, digest: str, cache_directory: Path, cancel_event: Event) -> VideoScan:
    """Return the scan of `path`, cached under its content `digest`. Decoding errors are cached too."""
    cache_path = cache_directory / f"{digest}.{SCAN_FORMAT}.json"
    if cache_path.exists():
        return VideoScan.model_validate_json(cache_path.read_bytes())
    try:
        scan = _detect_shots(path, cancel_event)
    except VideoError as error:
        scan = VideoScan(fault=str(error))
    write_text(cache_path, scan.model_dump_json())
    return scan


def create_thumbnail(frame: av.VideoFrame, reformatter: VideoReformatter) -> np.ndarray:
    """Return `frame` as an int16 RGB array of the cut detector's input size."""
    thumbnail = reformatter.reformat(frame, *THUMBNAIL_SIZE, "rgb24", interpolation="AREA", threads=1)
    return thumbnail.to_ndarray().astype(np.int16)


def _detect_shots(path: Path, cancel_event: Event) -> VideoScan:
    times: list[float] = []
    reformatter, detector = VideoReformatter(), CutDetector(SCAN_JUMP_FRACTION)
    with open_container(path) as (container, stream):
        for seconds, frame, _ in decode_frames(demux_complete(path, container, stream), stream):
            if cancel_event.is_set():
                raise CancelledError
            detector.add_thumbnail(create_thumbnail(frame, reformatter))
            times.append(seconds)
    intervals = np.diff(times)
    if not intervals.any():
        raise VideoError("the file has fewer than two frames")
    if intervals.min() < 0:
        raise VideoError(f"the timestamps go backwards at {times[intervals.argmin()] - times[0]:.2f} s")
    starts = [times[frame] for frame in (0, *detector.cuts)]
    return VideoScan(borders=[*starts, times[-1] + intervals.mean()], fps=1 / intervals.mean())


@dataclass(frozen=True)
class ScanResults:
    files: dict[Path, tuple[FileIdentity, VideoScan]]
    """The identity and the scan of each file that can be read."""
    unreadable: dict[Path, str]
    """The error of each other file."""


def scan_files(
    paths: Sequence[Path], config: FootageConfig, cache_directory: Path, set_status: Callable[[str], None]
) -> ScanResults:
    """Scan `paths` in threads, with results cached in `cache_directory`.

    Raises:
        DynscError: As soon as more than `config.max_unreadable` of the files are unreadable.
    """
    scans, cancel_event = ScanResults({}, {}), Event()

    def identify_and_scan(path: Path) -> tuple[FileIdentity | None, VideoScan]:
        try:
            identity = identify_file(path, cache_directory)
            return identity, scan_file(path, identity.digest, cache_directory, cancel_event)
        except VideoError as error:
            return None, VideoScan(fault=str(error))

    try:
        with closing(prefetch(identify_and_scan, paths, config.readers, SCAN_PREFETCH_DEPTH)) as results:
            for path, (identity, scan) in zip(
                report_progress(paths, "scanning videos", set_status), results, strict=True
            ):
                if scan.fault is not None:
                    scans.unreadable[path] = scan.fault
                elif identity:
                    scans.files[path] = identity, scan
                if len(scans.unreadable) / len(paths) > config.max_unreadable:
                    raise DynscError(
                        f"at least {len(scans.unreadable)} of {len(paths)} videos can't be read, and "
                        f"footage.max_unreadable is {config.max_unreadable:g}: "
                        + _format_errors(scans.unreadable)
                    )
    finally:
        cancel_event.set()
    return scans


def _format_errors(errors: dict[Path, str]) -> str:
    descriptions = [f"{path} ({error})" for path, error in sorted(errors.items())[:MAX_LISTED_ERRORS]]
    return "; ".join(descriptions) + ("; ..." if len(errors) > MAX_LISTED_ERRORS else "")
