"""Format versions of stored documents, and their migrations. No function modifies its input or a file."""

import copy
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError, safe_open

from dynsc.errors import DynscError, get_first_line

Document = dict[str, Any]

RUN_FORMAT = 2
"""Of `run.json`, `config.yaml` and the checkpoints."""
DOCUMENT_FORMAT = 1
"""Of the summaries, the baseline and the status."""
PARSE_ERRORS = (yaml.YAMLError, SafetensorError, ValueError, KeyError, TypeError, AttributeError)
SCORER_INPUT_PREFIXES = ("preset", "reward terms")
"""Of the names in a manifest's `inputs` whose fingerprints changed after format 1."""


def require_format(stored: Document, path: Path, newest: int = DOCUMENT_FORMAT) -> None:
    """Raise `DynscError` unless the document `stored`, read from `path`, has a format up to `newest`."""
    if stored.get("format") not in range(1, newest + 1):
        raise DynscError(f"{path} has format {stored.get('format')}; this dynsc reads up to format {newest}")


@contextmanager
def report_parse_errors(path: Path) -> Iterator[None]:
    """Convert the block's parsing errors to a `DynscError` that names `path`."""
    try:
        yield
    except PARSE_ERRORS as error:
        raise DynscError(f"{path} is damaged, or from a newer dynsc: {get_first_line(error)}") from error


def migrate_recipe(recipe: Document, stored_format: int) -> Document:
    """Make explicit what format 1 implied: it accepted any preset, and had no default `drift_limit`."""
    if stored_format > 1:
        return recipe
    recipe = copy.deepcopy(recipe)
    recipe.setdefault("allow_uncalibrated_preset", True)
    for stage in recipe["stages"]:
        if stage.get("kind") == "nft":
            stage.setdefault("objective", {}).setdefault("drift_limit", None)
            sampler = stage.setdefault("evaluation", {}).setdefault("sampler", {"steps": 40})
            stage["evaluation"]["sampler"] = {"steps": 10, "guidance": 1.0} | sampler
    return recipe


def keep_format_1_defaults(given: Document, stored: Document) -> Document:
    """For each key whose default changed after format 1, and that `given` omits, take the run's own value."""
    given = copy.deepcopy(given)
    given.setdefault("allow_uncalibrated_preset", stored["allow_uncalibrated_preset"])
    for stage, stored_stage in zip(given["stages"], stored["stages"], strict=False):
        if stage["kind"] == stored_stage["kind"] == "nft":
            stage.setdefault("objective", {}).setdefault(
                "drift_limit", stored_stage["objective"]["drift_limit"]
            )
            evaluation = stage.setdefault("evaluation", {})
            evaluation["sampler"] = stored_stage["evaluation"]["sampler"] | evaluation.get("sampler", {})
    return given


def migrate_manifest(manifest: Document, recipe: Document, adapters: list[Path]) -> Document:
    """Format 1 did not record the recipe that was trained with, so `config.yaml` stands for it.

    `adapters` has each stage's adapter path. Where that file exists, its header has the true `lora` keys.
    """
    recipe = copy.deepcopy(recipe)
    for stage, adapter in zip(recipe["stages"], adapters, strict=True):
        if adapter.is_file():
            stage["lora"] = _read_lora_settings(adapter)
    inputs = {
        name: value
        for name, value in manifest["inputs"].items()
        if not name.startswith(SCORER_INPUT_PREFIXES)
    }
    return {"created_format": 1, "inputs": inputs, "recipe": recipe}


def _read_lora_settings(adapter: Path) -> Document:
    with safe_open(adapter, "np") as file:
        settings = json.loads(file.metadata()["lora_adapter_metadata"])
    names = {"rank": "r", "alpha": "lora_alpha", "targets": "target_modules"}
    return {key: settings[f"transformer.{name}"] for key, name in names.items()}


def migrate_checkpoint_header(header: Document) -> Document:
    """Add the keys that older checkpoints lack, and `requires_checksum`, which is False for format 1.

    Without `baseline_settings`, an nft stage measures both baselines again. An sft stage verifies only
    the dataset fingerprints that are stored.
    """
    state = copy.copy(header["state"])
    if "steerer" in state:
        state["baseline_settings"] = _migrate_baseline_settings(state.get("baseline_settings", {}))
    return {"unlogged": None} | header | {"state": state, "requires_checksum": header["format"] > 1}


def _migrate_baseline_settings(settings: Document) -> Document:
    """Release 0.4.0 stored no guidance interval, and had a fixed `log_compression`."""
    if len(settings.get("evaluation", ())) != 3:
        return settings
    preset, sampler, reward, video_count = settings["steering"]
    return {
        "steering": [preset, sampler, 1, video_count, reward | {"log_compression": 3.0}],
        "evaluation": [*settings["evaluation"][:2], 1, settings["evaluation"][2]],
    }


def migrate_stage_summary(summary: Document) -> Document:
    """Format 1 had no `exported`, and called any gain valid that kept the guards.

    Its adapter stays the default result if the gain is positive and only the report's size is at fault.
    """
    if "exported" in summary:
        return summary
    if summary["kind"] == "sft":
        return summary | {"exported": True}
    is_positive = bool(summary["gain"]) and summary["gain"]["mean"] > 0
    faults = [fault for fault in summary["comparison"]["faults"] if not fault.startswith("the report has")]
    return summary | {"valid": summary["valid"] and is_positive, "exported": is_positive and not faults}


def migrate_summary(summary: Document) -> Document:
    """The earliest format 1 runs had one stage, whose `updates` they stored only at the top level."""
    stages = [
        migrate_stage_summary(stage) | {"updates": stage.get("updates") or summary["updates"]}
        for stage in summary["stages"]
    ]
    return summary | {"stages": stages, "valid": stages[-1]["valid"]}


def migrate_log_row(row: Document, first_stage_name: str) -> Document:
    """The earliest format 1 runs had one stage, which the rows of `metrics.jsonl` did not name."""
    return row if "stage" in row else row | {"stage": first_stage_name}


def add_generation_defaults(values: dict[str, Any], weights: str, shift: float | None) -> dict[str, Any]:
    """Add the keys that the first release's `generation.json` lacks to its flattened `values`."""
    return {"weights": weights, "model.frozen_loras": [], "sampler.shift": shift, "chunk_count": 1} | values
