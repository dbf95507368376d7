"""Checkpoints: one safetensors file each, with the non-tensor state as JSON in its header."""

__lazy_modules__ = ["safetensors.torch"]

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from dynsc.errors import DynscError, get_first_line
from dynsc.runs.layout import StageDirectory
from dynsc.runs.migrations import RUN_FORMAT, migrate_checkpoint_header, require_format
from dynsc.utils.files import write_atomically
from dynsc.utils.hashing import get_tensor_bytes

if TYPE_CHECKING:
    from torch import Tensor

MAX_CHECKPOINT_COUNT = 2


@dataclass(frozen=True)
class Checkpoint:
    update: int
    seconds: float
    tensors: "dict[str, dict[str, Tensor]]"
    """By section, then by name."""
    state: dict[str, Any]
    unlogged: dict[str, Any] | None = None
    """The update's log row, if its evaluation had not run yet."""

    @property
    def policy_weights(self) -> "dict[str, Tensor]":
        """The EMA policy's weights, or without one the trained weights, under diffusers' names."""
        return self.tensors.get("average") or {
            name.removeprefix("weight/").replace(".default.", "."): tensor
            for name, tensor in self.tensors["engine"].items()
            if name.startswith("weight/")
        }


def save_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    """Write `checkpoint` atomically, and delete all but the newest `MAX_CHECKPOINT_COUNT` files."""
    header = json.dumps(
        {
            "format": RUN_FORMAT,
            "update": checkpoint.update,
            "seconds": checkpoint.seconds,
            "state": checkpoint.state,
            "unlogged": checkpoint.unlogged,
        }
    )
    tensors = {
        f"{section}/{name}": tensor.contiguous()
        for section, section_tensors in checkpoint.tensors.items()
        for name, tensor in section_tensors.items()
    }
    with write_atomically(directory / f"{checkpoint.update:08d}.safetensors") as temporary_path:
        save_file(tensors, temporary_path, {"dynsc": header, "sha256": _compute_checksum(header, tensors)})
    for path in list_checkpoint_files(directory)[:-MAX_CHECKPOINT_COUNT]:
        path.unlink()


def load_latest_checkpoint(directory: Path) -> Checkpoint | None:
    paths = list_checkpoint_files(directory)
    return _load_checkpoint(paths[-1]) if paths else None


def list_checkpoint_files(directory: Path) -> list[Path]:
    """Return the files, oldest first. A file's stem is its update."""
    return sorted(directory.glob("[0-9]" * 8 + ".safetensors"))


def list_checkpoints(stage: StageDirectory) -> list[int]:
    """Return the updates whose weights are stored: each file's own, and the best one in each file."""
    return sorted(_index_updates(stage))


def read_selection(stage: StageDirectory) -> dict[str, Any]:
    """Return the latest checkpoint's selection state, with `best_update` and `best_gain`, if it has one."""
    paths = list_checkpoint_files(stage.checkpoints)
    return _read_selection(paths[-1]) if paths else {}


def read_policy_weights(stage: StageDirectory, update: int) -> "dict[str, Tensor]":
    """Return the evaluated policy's weights at an `update` of `list_checkpoints`, under diffusers' names."""
    checkpoint = _load_checkpoint(_index_updates(stage)[update])
    return checkpoint.policy_weights if checkpoint.update == update else checkpoint.tensors["best"]


def _index_updates(stage: StageDirectory) -> dict[int, Path]:
    paths = list_checkpoint_files(stage.checkpoints)
    best = {
        update: path for path in paths if (update := _read_selection(path).get("best_update")) is not None
    }
    return best | {int(path.stem): path for path in paths}


def _read_selection(path: Path) -> dict[str, Any]:
    with _open_checkpoint(path, "np") as (header, _):
        return header["state"].get("selection", {})


def _load_checkpoint(path: Path) -> Checkpoint:
    with _open_checkpoint(path, "pt") as (header, file):
        tensors, metadata = {key: file.get_tensor(key) for key in file.keys()}, file.metadata()  # noqa: SIM118
        has_checksum = header["requires_checksum"] or "sha256" in metadata
        if has_checksum and metadata.get("sha256") != _compute_checksum(metadata["dynsc"], tensors):
            raise ValueError("its content does not match its checksum")
    sections: dict[str, dict[str, Tensor]] = {}
    for key, tensor in tensors.items():
        section, _, name = key.partition("/")
        sections.setdefault(section, {})[name] = tensor
    return Checkpoint(header["update"], header["seconds"], sections, header["state"], header["unlogged"])


@contextmanager
def _open_checkpoint(path: Path, framework: str) -> Iterator[tuple[dict[str, Any], Any]]:
    try:
        with safe_open(path, framework) as file:
            header = json.loads(file.metadata()["dynsc"])
            require_format(header, path, RUN_FORMAT)
            yield migrate_checkpoint_header(header), file
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise DynscError(
            f"{path} is damaged ({get_first_line(error)}); remove it to resume from the previous checkpoint"
        ) from error


def _compute_checksum(header: str, tensors: "Mapping[str, Tensor]") -> str:
    digest = hashlib.sha256(header.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(get_tensor_bytes(tensor))
    return digest.hexdigest()
