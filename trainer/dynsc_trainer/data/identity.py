"""Identifying a video file by its content, wherever it is moved or copied to."""

import hashlib
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from dynsc.errors import VideoError
from dynsc.utils.files import write_text
from dynsc.video.decode import VideoFile
from dynsc.video.sources import open_video

DIGEST_FORMAT = 1
"""Part of the file name of each stored digest."""
SAMPLE_COUNT, SAMPLE_BYTES = 4, 2**14


class FileIdentity(NamedTuple):
    sample_hash: str
    """A hash of the size and of samples of the content. It seeds the validation split and the clip order."""
    digest: str
    """A hash of the whole content, which keys everything that is derived from the frames."""
    stat_key: str
    """A hash of the file's metadata when `digest` was computed."""

    def verify_file(self, path: Path) -> None:
        """Raise `VideoError` unless `path` still has this content."""
        stat_key = _compute_stat_key(path)
        if stat_key != self.stat_key and _compute_digest(path, stat_key) != self.digest:
            raise VideoError("it has changed since it was scanned")


def identify_file(path: Path, cache_directory: Path) -> FileIdentity:
    """Return the identity of `path`. It is hashed only if `cache_directory` has no digest for it."""
    stat_key = _compute_stat_key(path)
    digest_path = cache_directory / f"{stat_key}.{DIGEST_FORMAT}.sha256"
    if not digest_path.exists():
        write_text(digest_path, _compute_digest(path, stat_key))
    return FileIdentity(_compute_sample_hash(path), digest_path.read_text(), stat_key)


def _compute_stat_key(path: Path) -> str:
    """Hash the metadata, including ctime, which changes on every write even if mtime is restored."""
    if not isinstance(open_video(path, fps=1), VideoFile):
        raise VideoError("frames and arrays have no frame rate; encode them as a video")
    stat = path.stat()
    fields = str(path.absolute()), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return hashlib.sha256(ascii(fields).encode()).hexdigest()[:32]


@lru_cache(maxsize=2**16)
def _compute_digest(path: Path, stat_key: str) -> str:
    """`stat_key` is part of the cache key only."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _compute_sample_hash(path: Path) -> str:
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for sample in range(SAMPLE_COUNT):
            file.seek(max(size - SAMPLE_BYTES, 0) * sample // (SAMPLE_COUNT - 1))
            digest.update(file.read(SAMPLE_BYTES))
    return digest.hexdigest()[:32]
