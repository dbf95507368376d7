"""Parsing the model arguments of `evaluate_models`."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import dynsc_configs
from dynsc.api.arguments import convert_to_strings
from dynsc.api.generation_source import WEIGHTS_SUFFIXES, GenerationSource, open_source
from dynsc.errors import DynscError
from dynsc.generators.architecture import require_pipeline_layout
from dynsc.runs.directory import RunDirectory
from dynsc.video.search import VIDEO_SUFFIXES

CHECKPOINT_SUFFIX = re.compile(r"(.+):(base|best|last|\d+)")
RECIPE_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class ModelSource:
    name: str
    argument: str
    kind: Literal["videos", "scores", "generator"]
    location: str
    checkpoint: str | None = None
    """For a run: `base`, `best`, `last` or an update number."""

    @property
    def path(self) -> Path:
        return Path(self.location).expanduser()

    @property
    def generation_arguments(self) -> dict[str, Any]:
        is_base = self.checkpoint == "base"
        return {"source": self.location, "base": is_base, "checkpoint": None if is_base else self.checkpoint}

    def open_generator(self) -> GenerationSource:
        """Check the source and return its settings, without loading weights."""
        arguments = self.generation_arguments
        source = open_source(self.location, None, arguments["base"], arguments["checkpoint"])
        require_pipeline_layout(source.settings.model)
        return source


def parse_models(models: str | Path | Sequence[str | Path] | Mapping[str, str | Path]) -> list[ModelSource]:
    """Parse `SOURCE` or `NAME=SOURCE` arguments. A default name is the shortest unique end of the path."""
    if isinstance(models, Mapping):
        sources = [_parse_source(name, str(argument)) for name, argument in models.items()]
    else:
        sources = [_parse_source(*_split_name(argument)) for argument in convert_to_strings(models)]
    if not sources:
        raise DynscError("expected at least one model")
    unnamed = [source for source in sources if not source.name]
    sources = [
        source if source.name else replace(source, name=_get_default_name(source, unnamed))
        for source in sources
    ]
    for name, count in Counter(source.name.casefold() for source in sources).items():
        if count > 1:
            raise DynscError(f"{count} models have the name '{name}'; name each one, as in NAME=PATH")
    return sources


def _split_name(argument: str) -> tuple[str, str]:
    name, _, location = argument.partition("=")
    is_named = location and not _is_existing_path(_split_checkpoint(argument)[0])
    return (name, location) if is_named else ("", argument)


def _split_checkpoint(argument: str) -> tuple[str, str | None]:
    match = CHECKPOINT_SUFFIX.fullmatch(argument)
    return (match[1], match[2]) if match and not _is_existing_path(argument) else (argument, None)


def _is_existing_path(location: str) -> bool:
    return Path(location).expanduser().exists()


def _parse_source(name: str, argument: str) -> ModelSource:
    location, checkpoint = _split_checkpoint(argument)
    source = ModelSource(name, argument, "generator", location, checkpoint)
    path, suffix = source.path, source.path.suffix.lower()
    if checkpoint or RunDirectory(path).manifest.exists() or (path / "model_index.json").exists():
        return source
    if path.is_dir():
        has_weights = any(entry.suffix in WEIGHTS_SUFFIXES for entry in path.iterdir())
        return source if has_weights and (path / "config.json").exists() else replace(source, kind="videos")
    if path.is_file() and suffix in VIDEO_SUFFIXES:
        raise DynscError(f"{location} is one video; expected a directory of videos for each model")
    if path.is_file() and suffix not in (*RECIPE_SUFFIXES, *WEIGHTS_SUFFIXES):
        return replace(source, kind="scores")
    is_shipped = location.startswith(dynsc_configs.BUILTIN_PREFIX) or location in dynsc_configs.list_recipes()
    could_be_hub_name = len(path.parts) == 2 and not path.parent.exists()
    if not (path.exists() or is_shipped or could_be_hub_name):
        raise DynscError(
            f"'{location}' is not a directory of videos, a score file, a run, a recipe or a model"
        )
    return source


def _get_default_name(source: ModelSource, sources: Sequence[ModelSource]) -> str:
    def get_suffix(each: ModelSource, part_count: int) -> str:
        path = each.path.with_suffix("") if each.path.is_file() else each.path
        parts = (path.resolve() if path.name in ("", "..") else path).parts[-part_count:]
        return str(Path(*parts)) + (f":{each.checkpoint}" if each.checkpoint else "")

    for part_count in range(1, len(source.path.parts)):
        if [get_suffix(each, part_count) for each in sources].count(get_suffix(source, part_count)) == 1:
            return get_suffix(source, part_count)
    return get_suffix(source, len(source.path.parts) or 1)
