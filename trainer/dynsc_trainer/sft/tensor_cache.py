"""A disk cache of tensors, keyed by the inputs that they were computed from."""

import hashlib
import json
import zlib
from pathlib import Path

from safetensors.torch import load, save
from torch import Tensor

from dynsc.errors import DynscError
from dynsc.utils.files import write_atomically

CACHE_FORMAT = 1

CacheKey = tuple[str | float, ...]


class TensorCache:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def _get_path(self, key: CacheKey) -> Path:
        name = hashlib.sha256(json.dumps([CACHE_FORMAT, *key]).encode()).hexdigest()
        return self._directory / name[:2] / name[2:]

    def has_tensors(self, key: CacheKey) -> bool:
        return self._get_path(key).exists()

    def save_tensors(self, key: CacheKey, tensors: dict[str, Tensor], *, compress: bool) -> None:
        """Store `tensors`. Use `compress` for prompt embeddings, which are mostly padding."""
        content = save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
        with write_atomically(self._get_path(key)) as temporary_path:
            temporary_path.write_bytes(zlib.compress(content, level=int(compress)))

    def load_tensors(self, key: CacheKey) -> dict[str, Tensor]:
        """Return the tensors at `key`. Raise `DynscError` if their file is missing or damaged."""
        try:
            return load(zlib.decompress(self._get_path(key).read_bytes()))
        except (OSError, zlib.error) as error:
            raise DynscError(f"{self._get_path(key)} is missing or damaged; delete it and resume") from error
