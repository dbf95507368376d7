"""Writing files atomically, hashing them and removing them."""

import hashlib
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError

from dynsc.errors import DynscError

TEMPORARY_PREFIX = ".draft-"
TEMPORARY_PATTERNS = (f"{TEMPORARY_PREFIX}*", ".tmp??????")
"""The files that a killed writer leaves. The second pattern is safetensors' own temporary file."""
SIGNATURE_BYTES = 4096


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write a file or directory to. After an fsync, it is renamed to `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f"{TEMPORARY_PREFIX}{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary_path
        for file in (
            filter(Path.is_file, temporary_path.rglob("*")) if temporary_path.is_dir() else [temporary_path]
        ):
            with file.open("rb+") as written:
                os.fsync(written.fileno())
        temporary_path.replace(path)
    except SafetensorError as error:  # its form of an OSError, such as a full disk
        raise DynscError(f"can't write {path}: {error}") from error
    finally:
        remove_path(temporary_path)


def is_replaceable(path: Path, signature: bytes) -> bool:
    """Whether `path` is absent, empty, or a file whose first bytes match the regex `signature`."""
    if not path.is_file():
        return not os.path.lexists(path)
    with path.open("rb") as file:
        header = file.read(SIGNATURE_BYTES)
    return not header or re.match(signature, header, re.DOTALL) is not None


def require_replaceable(path: Path, signature: bytes) -> None:
    """Refuse to replace anything but dynsc's own output of the kind that `signature` identifies."""
    if not is_replaceable(path, signature):
        raise DynscError(f"{path} exists, and is not an earlier output of this command; choose another path")


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remove_path(path: Path) -> None:
    """Remove a file or a directory, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
