"""Cutting shots into clips, and splitting the clips into training and validation sets by source video."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from dynsc.config.model import ClipShape
from dynsc.errors import DynscError, VideoError
from dynsc.utils.hashing import derive_seed
from dynsc_trainer.data.decoding import read_clip
from dynsc_trainer.data.identity import FileIdentity
from dynsc_trainer.data.listing import VideoEntry
from dynsc_trainer.data.scanning import ScanResults

REPORT_FORMAT = 1


class FootageClip(NamedTuple):
    """A time range of a video file, in seconds on the file's clock. The field order is the sort order."""

    sample_hash: str
    start: float
    stop: float
    """The end of the clip's shot. No frame at or after it is used."""
    caption: str
    split_value: float
    """A hash of the source video in [0, 1). Clips with the lowest values form the validation set."""
    identity: FileIdentity
    path: Path

    def read_frames(self, shape: ClipShape) -> np.ndarray:
        """Return RGB uint8 frames (T, H, W, 3) of `shape`. Raise `DynscError` if the file has changed."""
        try:
            self.identity.verify_file(self.path)
            return read_clip(self.path, self.start, self.stop, shape)
        except VideoError as error:
            raise DynscError(f"can't read {self.path} any more: {error}; restore it and resume") from error


def cut_clips(entries: Sequence[VideoEntry], scans: ScanResults, shape: ClipShape) -> list[FootageClip]:
    """Return all clips of `shape` in `entries`, ordered by file content and not by name or table row."""
    return sorted(
        clip for entry in entries if entry.path in scans.files for clip in _cut_entry(entry, scans, shape)
    )


def _cut_entry(entry: VideoEntry, scans: ScanResults, shape: ClipShape) -> Iterator[FootageClip]:
    """Yield consecutive clips of each shot. A video of exactly one clip duration gives one clip."""
    identity, scan = scans.files[entry.path]
    origin, duration = scan.borders[0], max(shape.frames - 1, 1) / shape.fps
    split_value = derive_seed("validation", entry.source or identity.sample_hash) / 2**63
    for shot_start, shot_end in pairwise(scan.borders):
        start, stop = max(shot_start, origin + entry.start), min(shot_end, origin + entry.end)
        for index in range(math.floor((stop - start + 0.5 / shape.fps) / duration)):
            yield FootageClip(
                identity.sample_hash,
                start + index * duration,
                stop,
                entry.caption,
                split_value,
                identity,
                entry.path,
            )


def find_validation_threshold(clips: Sequence[FootageClip], validation_fraction: float) -> float:
    """Return the highest `split_value` in the validation set.

    It is `validation_fraction`, unless that would leave either set empty.
    """
    split_values = {clip.split_value for clip in clips}
    if len(split_values) < 2:
        raise DynscError(
            f"only {clips[0].path} is long enough, and validation needs a source video of its own; add one, "
            "or list parts of this one in a table with start, end and source columns"
        )
    return min(max(validation_fraction, min(split_values)), math.nextafter(max(split_values), 0))


@dataclass(frozen=True)
class ClipSplit:
    """A stage's training clips at each shape, and its validation clips."""

    scans: ScanResults
    training: dict[ClipShape, list[FootageClip]]
    validation: list[FootageClip]
    """Clips of the first shape. Their source videos are excluded from training at every shape."""

    @classmethod
    def from_entries(
        cls,
        entries: Sequence[VideoEntry],
        scans: ScanResults,
        shapes: Sequence[ClipShape],
        validation_fraction: float,
    ) -> Self:
        """Cut `entries` at each of `shapes`, and hold out `validation_fraction` of the source videos."""
        clips = {shape: cut_clips(entries, scans, shape) for shape in shapes}
        for shape, shape_clips in clips.items():
            if not shape_clips:
                shots_by_file = (pairwise(scan.borders) for _, scan in scans.files.values())
                longest = max((end - start for shots in shots_by_file for start, end in shots), default=0)
                range_note = " within a row's start and end" if longest >= _get_duration(shape) else ""
                raise DynscError(
                    f"no video has {_get_duration(shape):g} s without a cut{range_note}; "
                    f"the longest shot is {longest:.2f} s"
                )
        threshold = find_validation_threshold(clips[shapes[0]], validation_fraction)
        training = {
            shape: [clip for clip in shape_clips if clip.split_value > threshold]
            for shape, shape_clips in clips.items()
        }
        for shape, shape_clips in training.items():
            if not shape_clips:
                raise DynscError(
                    f"only videos held out for validation have {_get_duration(shape):g} s without a cut"
                )
        return cls(scans, training, [clip for clip in clips[shapes[0]] if clip.split_value <= threshold])

    @property
    def fingerprint(self) -> str:
        """A hash of the clips and captions, which moving or renaming the files does not change."""
        digest = hashlib.sha256()
        for clips in (*self.training.values(), self.validation):
            content = [
                (clip.sample_hash, round(clip.start, 4), round(clip.stop, 4), clip.caption) for clip in clips
            ]
            digest.update(json.dumps(content).encode())
        return digest.hexdigest()

    @property
    def content_fingerprint(self) -> str:
        """A hash of every byte of the used files, of which `fingerprint` covers only samples."""
        groups = (*self.training.values(), self.validation)
        digests = sorted({clip.identity.digest for clips in groups for clip in clips})
        return hashlib.sha256("".join(digests).encode()).hexdigest()

    def create_report(self, default_caption: str | None) -> dict[str, Any]:
        """Return the content of `footage.json`: clip counts, and the skipped and held-out files."""
        [shape, *_], files = self.training, self.scans.files
        used_paths = {clip.path for clips in (*self.training.values(), self.validation) for clip in clips}
        return {
            "format": REPORT_FORMAT,
            "videos": len(used_paths),
            "training_clips": {
                f"{_get_duration(clip_shape):g}": len(clips) for clip_shape, clips in self.training.items()
            },
            "validation_clips": len(self.validation),
            "default_captions": sum(clip.caption == default_caption for clip in self.training[shape]),
            "cuts": sum(len(scan.borders) - 2 for _, scan in files.values()),
            "unreadable": {str(path): error for path, error in sorted(self.scans.unreadable.items())},
            "too_short": sorted(map(str, files.keys() - used_paths)),
            "slower": sorted(str(path) for path in used_paths if files[path][1].fps < 0.99 * shape.fps),
            "held_out": sorted({str(clip.path) for clip in self.validation}),
        }


def _get_duration(shape: ClipShape) -> float:
    return (shape.frames - 1) / shape.fps
