"""Reading LoRA files of diffusers, peft, ComfyUI and kohya. A tensor that can't be applied is an error."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from peft.utils.other import get_pattern_key
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from dynsc.config.model import AdapterConfig
from dynsc.errors import DynscError, get_first_line
from dynsc.generators.lora.metadata import EXPERT_NAMES, AdapterMetadata, read_header
from dynsc.generators.lora.wan_names import MODULATION, convert_layer_names, get_diffusers_name
from dynsc.utils.files import hash_file

PEFT_PREFIX = "base_model.model."
PEFT_FILE_STEM = "adapter_model"
KEY_PATTERN = re.compile(
    r"(?:base_model\.model\.)?(?:transformer\.|(?:model\.)?diffusion_model\.)?(?P<layer>.+?)\."
    r"(?:(?:(?P<down>lora_A|lora[_.]down)|(?P<up>lora_B|lora[_.]up))(?:(?:\.default)?\.weight)?"
    r"|(?P<up_bias>lora_B(?:\.default)?\.bias)|(?P<alpha>alpha)|(?P<difference>diff(?:_b|_m)?))"
)
BASE_PRESERVING_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
"""peft's other values of `init_lora_weights` also change the base weights."""


class Factors(NamedTuple):
    """Adds `scale * up @ down` to a layer's weight."""

    down: Tensor
    up: Tensor
    scale: float


class Lora(NamedTuple):
    """A change of a transformer's parameters, in float32 and under diffusers' names."""

    name: str
    factors: dict[str, Factors]
    """By linear layer."""
    differences: dict[str, Tensor]
    """By parameter: tensors that are added as they are, as few-step LoRAs have for biases and norms."""


def read_lora(name: str) -> dict[str, Factors]:
    """Read a LoRA to continue training, which must consist of low-rank factors alone."""
    lora = read_full_lora(name)
    if lora.differences:
        raise DynscError(
            f"the LoRA {lora.name} has full differences (.diff, .diff_b or .diff_m) for "
            f"{len(lora.differences)} parameters, such as {min(lora.differences)}, "
            "which a trained adapter can't represent; list it in model.frozen_loras"
        )
    if AdapterMetadata.from_file(find_lora_file(name)).includes_frozen_loras:
        raise DynscError(
            f"the LoRA {lora.name} includes its run's model.frozen_loras; "
            "start from that run's directory, with the same model.frozen_loras"
        )
    return lora.factors


def read_full_lora(name: str) -> Lora:
    """Read a safetensors file, or a directory with one, or with one for each of two experts.

    Differences that are all zero are omitted.
    """
    if expert_files := _find_expert_files(Path(name).expanduser()):
        return join_experts(
            name, {expert: read_full_lora(str(path)) for expert, path in expert_files.items()}
        )
    path = find_lora_file(name)
    try:
        tensors = load_file(path)
        if not tensors:
            raise ValueError("it contains no tensors")
        return _parse_tensors(str(path), tensors, _read_settings(path, tensors))
    except (OSError, SafetensorError, ValueError) as error:
        raise DynscError(f"can't use the LoRA {path}: {get_first_line(error)}") from error


def convert_adapter(name: str, weights: Mapping[str, Tensor], spec: AdapterConfig) -> Lora:
    """Convert the output of `get_adapter_weights` to a `Lora` called `name`."""
    return _parse_tensors(name, weights, {"lora_alpha": spec.alpha})


def _parse_tensors(name: str, tensors: Mapping[str, Tensor], settings: dict[str, Any]) -> Lora:
    layers: dict[str, dict[str, Tensor]] = {}
    differences = {}
    for key, stored in tensors.items():
        match, tensor = KEY_PATTERN.fullmatch(key), stored.float()
        if not match:
            raise ValueError(f"unexpected key {key}: expected LoRA factors, an alpha or a difference")
        if not tensor.isfinite().all():
            raise ValueError(f"{key} has values that are not finite")
        if not match["difference"]:
            layers.setdefault(match["layer"], {})[str(match.lastgroup)] = tensor
        elif tensor.any():
            differences[_get_parameter_name(match["layer"], match["difference"])] = tensor
    names, factors = convert_layer_names(list(layers)), {}
    for layer, parts in layers.items():
        factors[names[layer]] = _parse_factors(layer, parts, settings)
        if "up_bias" in parts and parts["up_bias"].any():
            differences[f"{names[layer]}.bias"] = factors[names[layer]].scale * parts["up_bias"]
    return Lora(name, factors, differences)


def _get_parameter_name(layer: str, suffix: str) -> str:
    """Return the parameter that a difference is added to. `suffix` is `diff`, `diff_b` or `diff_m`."""
    name = get_diffusers_name(f"{layer}.modulation" if suffix == "diff_m" else layer)
    if name.endswith(MODULATION):
        return name
    return f"{name}.bias" if suffix == "diff_b" else f"{name}.weight"


def find_lora_file(name: str) -> Path:
    """Return the file `name`, or the only safetensors file in that directory or in its `adapter`.

    Of a directory with a file for each expert, return the first. `read_full_lora` reads both.
    """
    path = Path(name).expanduser()
    if not path.exists():
        raise DynscError(f"there is no LoRA at {path}; give a safetensors file or its directory")
    if not path.is_dir():
        if path.suffix.lower() in (".bin", ".pt", ".pth", ".ckpt"):
            raise DynscError(f"the LoRA {path} is a pickle, which can run code; convert it to safetensors")
        return path
    if expert_files := _find_expert_files(path):
        return expert_files[EXPERT_NAMES[0]]
    files = sorted(path.glob("[!.]*.safetensors")) or sorted(path.glob("adapter/[!.]*.safetensors"))
    if len(files) != 1:
        raise DynscError(f"{path} contains {len(files)} safetensors files: expected 1; give the LoRA's file")
    return files[0]


def hash_lora_files(name: str) -> str:
    """Return the hash of the file that `read_full_lora` reads, or those of both experts' files."""
    paths = _find_expert_files(Path(name).expanduser()).values() or [find_lora_file(name)]
    return "+".join(map(hash_file, paths))


def _find_expert_files(directory: Path) -> dict[str, Path]:
    """Return the files by expert, if there are exactly two and their names say "high" and "low"."""
    files = sorted(directory.glob("[!.]*.safetensors"))
    words = [set(re.findall(r"(?<![a-z])(high|low)", file.stem.lower())) for file in files]
    if len(files) != 2 or {"high"} not in words or {"low"} not in words:
        return {}
    return {expert: files[words.index({expert.removesuffix("_noise")})] for expert in EXPERT_NAMES}


def join_experts(name: str, loras: Mapping[str, Lora]) -> Lora:
    """Combine LoRAs, by expert name, into one for a model with two experts."""
    return Lora(
        name,
        {f"{expert}.{key}": each for expert, lora in loras.items() for key, each in lora.factors.items()},
        {f"{expert}.{key}": each for expert, lora in loras.items() for key, each in lora.differences.items()},
    )


def split_experts(lora: Lora) -> dict[str, Lora]:
    """Invert `join_experts`. A LoRA for a model with one transformer gives an empty dict."""

    def select_entries(entries: Mapping[str, Any], prefix: str) -> dict[str, Any]:
        return {key.removeprefix(prefix): each for key, each in entries.items() if key.startswith(prefix)}

    loras = {
        expert: Lora(
            lora.name,
            select_entries(lora.factors, f"{expert}."),
            select_entries(lora.differences, f"{expert}."),
        )
        for expert in EXPERT_NAMES
    }
    return {expert: each for expert, each in loras.items() if each.factors or each.differences}


def _read_settings(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Read peft's settings, which diffusers stores in the file's header and peft in a file beside it."""
    text = read_header(path).get("lora_adapter_metadata")
    stored = json.loads(text) if text else _read_peft_config(path, tensors)
    settings = {key.removeprefix("transformer."): value for key, value in stored.items()}
    if settings.get("init_lora_weights", True) not in BASE_PRESERVING_INITIALIZATIONS:
        raise ValueError(f"init_lora_weights={settings['init_lora_weights']} changes the base model")
    return settings


def _read_peft_config(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Read the `adapter_config.json` beside `path`, unless it describes another adapter.

    It belongs to `adapter_model.safetensors` or, without one, to a file with peft's keys and its ranks.
    """
    config_path = path.with_name("adapter_config.json")
    if not config_path.exists():
        return {}
    if path.stem == PEFT_FILE_STEM:
        return json.loads(config_path.read_bytes())
    if any(path.parent.glob(f"{PEFT_FILE_STEM}.*")) or not all(
        key.startswith(PEFT_PREFIX) for key in tensors
    ):
        return {}
    config = json.loads(config_path.read_bytes())
    ranks = {len(tensor) for key, tensor in tensors.items() if ".lora_A." in key}
    return config if ranks <= {config.get("r"), *(config.get("rank_pattern") or {}).values()} else {}


def _parse_factors(layer: str, parts: dict[str, Tensor], settings: dict[str, Any]) -> Factors:
    down, up = parts.get("down"), parts.get("up")
    if down is None or up is None or (down.ndim, up.ndim) != (2, 2) or not 0 < len(down) == up.shape[1]:
        raise ValueError(f"{layer} does not have the two matrices of a linear layer's LoRA")
    rank, alphas = len(down), settings.get("alpha_pattern") or {}
    alpha = parts.get("alpha", alphas.get(get_pattern_key(alphas, layer), settings.get("lora_alpha", rank)))
    return Factors(down, up, float(alpha) / (math.sqrt(rank) if settings.get("use_rslora") else rank))
