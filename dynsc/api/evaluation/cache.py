"""A cache of JSON values, keyed by a video's content and by everything else that determines the value."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dynsc.utils.files import hash_file, write_text
from dynsc.video.images import list_images

FORMAT = 1


def compute_key(*parts: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT, *parts]).encode()).hexdigest()


def hash_video(path: Path) -> str:
    """Return the hash of a file's bytes, or of a directory's frames in order. Names do not enter it."""
    return compute_key(*map(hash_file, list_images(path))) if path.is_dir() else hash_file(path)


@dataclass(frozen=True)
class ResultCache:
    """One file per entry, written atomically, so that processes can share a directory."""

    directory: Path | None
    """None disables the cache."""

    def read(self, key: str) -> Any | None:
        """Return the stored value. A damaged entry, or one of another format, is a miss."""
        if self.directory is None:
            return None
        try:
            entry = json.loads(self._get_path(self.directory, key).read_bytes())
            return entry["value"] if entry["format"] == FORMAT else None
        except (FileNotFoundError, ValueError, KeyError, TypeError):  # fmt: skip
            return None

    def write(self, key: str, value: object) -> None:
        if self.directory is not None:
            write_text(self._get_path(self.directory, key), json.dumps({"format": FORMAT, "value": value}))

    @staticmethod
    def _get_path(directory: Path, key: str) -> Path:
        return directory / key[:2] / f"{key}.json"
