"""A flow scheduler's timestep shift, from its config alone. Imports no torch."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

import dynsc_configs
from dynsc.config.model import ModelConfig

EULER_SCHEDULER = "FlowMatchEulerDiscreteScheduler"
UNSHIFTED_SPACINGS = ("use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas", "use_lu_lambdas")
"""In the multistep solvers, each of these replaces the shifted spacing."""


def get_shift_key(scheduler_class: str, config: Mapping[str, Any]) -> str | None:
    """Return the key of `config` that holds the shift. None if the scheduler applies no fixed shift."""
    if scheduler_class == EULER_SCHEDULER:
        return None if config.get("use_dynamic_shifting") else "shift"
    is_shifted = config.get("use_flow_sigmas") and not any(map(config.get, UNSHIFTED_SPACINGS))
    return "flow_shift" if is_shifted else None


def read_default_shift(spec: ModelConfig) -> float | None:
    """Return the checkpoint's shift. None if it has none, or if the checkpoint is not on this machine."""
    with suppress(OSError, ValueError):
        scheduler_class = _read_json(spec, "model_index.json")["scheduler"][-1]
        config = _read_json(spec, "scheduler/scheduler_config.json")
        return config.get(get_shift_key(scheduler_class, config))
    return None


def _read_json(spec: ModelConfig, name: str) -> Any:
    directory = dynsc_configs.resolve_path(spec.path, "models")
    path = directory / name if directory.exists() else hf_hub_download(spec.path, name, local_files_only=True)
    return json.loads(Path(path).read_bytes())
