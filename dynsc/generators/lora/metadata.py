"""The metadata in an adapter file's header. Imports no torch."""

import json
from pathlib import Path
from typing import Literal, Self

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save

from dynsc.config.model import SamplerConfig
from dynsc.errors import DynscError, get_first_line
from dynsc.utils.files import write_atomically
from dynsc.utils.schema import StrictModel

HEADER_KEY = "dynsc_metadata"
EXPERT_NAMES = ("high_noise", "low_noise")
"""The prefixes of the layer names of a model with two experts."""


class AdapterMetadata(StrictModel):
    format: Literal[1] = 1
    sampler: SamplerConfig | None = None
    """The sampler of the adapter's evaluation."""
    base_fingerprint: str | None = None
    base_dtype: Literal["float32", "bfloat16"] = "float32"
    """`Generator.fingerprint` of the model that it was trained on, and the dtype that this was loaded in."""
    includes_frozen_loras: bool = False
    """Whether the file is the sum of the trained adapter and `model.frozen_loras`."""

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Return the defaults for a file without this metadata, such as another program's."""
        try:
            return cls.model_validate_json(read_header(path).get(HEADER_KEY, "{}"))
        except ValidationError as error:
            raise DynscError(f"{HEADER_KEY} in {path} is damaged, or from a newer dynsc") from error

    def to_header(self) -> dict[str, str]:
        return {HEADER_KEY: self.model_dump_json()}


def read_header(path: Path) -> dict[str, str]:
    try:
        with safe_open(path, "numpy") as file:
            return file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise DynscError(f"can't use the LoRA {path}: {get_first_line(error)}") from error


def has_expert_layers(path: Path) -> bool:
    """Return whether the adapter file holds a LoRA for each of two experts."""
    targets = json.loads(read_header(path).get("lora_adapter_metadata", "{}")).get(
        "transformer.target_modules", ()
    )
    return any(target.startswith(EXPERT_NAMES) for target in targets)


def copy_adapter(source: Path, destination: Path, metadata: AdapterMetadata) -> None:
    """Copy a float32 adapter file, with `metadata` in place of its own."""
    header = read_header(source) | metadata.to_header()
    with write_atomically(destination) as temporary_path:
        temporary_path.write_bytes(save(load_file(source), header))
