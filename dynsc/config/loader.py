"""Reading a recipe from YAML, applying `key=value` overrides, and validating the result."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import ValidationError

import dynsc_configs
from dynsc.config.recipe import Recipe
from dynsc.errors import DynscError, get_first_line, list_validation_errors

KIND_SELECTOR = re.compile(r"stages\.(nft|sft)(?=[.=])")


def find_recipe_file(name: str) -> Path:
    """Return the path of `name`, which is a YAML file or a shipped recipe."""
    shipped = dynsc_configs.list_recipes()
    path = Path(name) if Path(name).is_file() else shipped.get(name)
    if path is None:
        raise DynscError(f"no recipe '{name}': give a YAML file or one of {', '.join(shipped)}")
    return path


def read_recipe_file(name: str) -> DictConfig:
    """Parse the YAML of the recipe `name`, without validating its keys."""
    try:
        with find_recipe_file(name).open("rb") as file:
            config = OmegaConf.load(file)
    except (OmegaConfBaseException, yaml.YAMLError, OSError) as error:
        raise DynscError(f"recipe '{name}' is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(config, DictConfig):
        raise DynscError(f"recipe '{name}' must be a mapping of keys to values")
    return config


def apply_overrides(values: DictConfig | dict[str, Any], overrides: Sequence[str]) -> Any:
    """Return a plain copy of `values` with each `dotted.key=value` of `overrides` applied."""
    config = OmegaConf.create(values)
    for override in overrides:
        if "=" not in override:
            raise DynscError(f"'{override}' is not of the form key=value")
        try:
            _apply_override(config, override)
        except (OmegaConfBaseException, yaml.YAMLError, TypeError, ValueError) as error:
            raise DynscError(f"can't apply '{override}': {get_first_line(error)}") from error
    # Interpolation stays unresolved, so that `${...}` in a prompt or a path remains text.
    return OmegaConf.to_container(config, resolve=False)


def _apply_override(config: DictConfig, override: str) -> None:
    """The prefixes `stages.nft.` and `stages.sft.` select every stage of that kind."""
    stages = {
        index: stage
        for index, stage in enumerate(config.get("stages") or ())
        if isinstance(stage, DictConfig)
    }
    if selector := KIND_SELECTOR.match(override):
        indices = [index for index, stage in stages.items() if stage.get("kind") == selector[1]]
        config.merge_with_dotlist([f"stages.{index}{override[selector.end() :]}" for index in indices])
        return
    config.merge_with_dotlist([override])
    if override.startswith("updates="):
        for stage in stages.values():
            stage.pop("updates", None)


def parse_recipe(name: str, values: Any) -> Recipe:
    """Validate `values`. The error names the recipe `name` and every invalid key."""
    try:
        return Recipe.model_validate(values)
    except ValidationError as error:
        messages = [
            re.sub(r"^(stages\.\d+)\.(nft|sft)", r"\1", each) for each in list_validation_errors(error)
        ]
        # If the only stage is invalid, pydantic also reports that the list of stages is too short.
        messages = [each for each in messages if "after validation, not 0" not in each] or messages
        raise DynscError(f"recipe '{name}': {'; '.join(messages)}") from error
