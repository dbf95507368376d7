"""The recipe keys that name files. A run stores absolute paths, which work from any directory."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dynsc.config.recipe import Recipe
from dynsc.runs.directory import RunDirectory
from dynsc_configs import BUILTIN_PREFIX

TOP_LEVEL_PATH_KEYS = ("model.path", "start_lora", "scorer.videoalign")
STAGE_PATH_KEYS = {
    "nft": ("preset", "prompts.train", "prompts.select", "prompts.report"),
    "sft": ("data", "footage.scans"),
}


def _iterate_path_keys(config: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yield each dotted key that has a path, the mapping that contains it, and its name in that mapping."""
    sections: list[tuple[str, dict[str, Any], tuple[str, ...]]] = [("", config, TOP_LEVEL_PATH_KEYS)]
    for index, lora in enumerate(config["model"]["frozen_loras"]):
        sections.append((f"model.frozen_loras.{index}.", lora, ("path",)))
    for index, stage in enumerate(config["stages"]):
        sections.append((f"stages.{index}.", stage, STAGE_PATH_KEYS[stage["kind"]]))
    for prefix, section, keys in sections:
        for key in keys:
            parent, _, name = key.rpartition(".")
            mapping = section[parent] if parent else section
            if mapping[name] and not mapping[name].startswith(BUILTIN_PREFIX):
                yield prefix + key, mapping, name


def map_paths(recipe: Recipe, convert: Callable[[str, str], str]) -> Recipe:
    """Return `recipe` with each path replaced by `convert(dotted_key, path)`.

    Hub names and preset names count as paths, and `builtin:` names do not.
    """
    config = recipe.model_dump()
    for key, mapping, name in _iterate_path_keys(config):
        mapping[name] = convert(key, mapping[name])
    for name, location in recipe.scorer.functions.items():
        path, _, function_name = location.rpartition(":")
        if path.endswith(".py"):
            config["scorer"]["functions"][name] = (
                f"{convert(f'scorer.functions.{name}', path)}:{function_name}"
            )
    return Recipe.model_validate(config)


def get_paths(recipe: Recipe) -> dict[str, str]:
    """Return the paths that `map_paths` visits, by dotted key."""
    paths: dict[str, str] = {}
    map_paths(recipe, paths.setdefault)
    return paths


def _is_preset_name(key: str, value: str) -> bool:
    return key.endswith(".preset") and value == Path(value).stem


def make_paths_absolute(recipe: Recipe) -> Recipe:
    """A symbolic link is not resolved, because its suffix and its sibling files are significant."""

    def make_absolute(key: str, value: str) -> str:
        path = Path(value).expanduser()
        may_be_name = key == "model.path" or key.endswith(".preset")
        if _is_preset_name(key, value) or (may_be_name and not path.exists()):
            return value
        return str(path.parent.resolve() / path.name)

    return map_paths(recipe, make_absolute)


def locate_paths(recipe: Recipe, run: RunDirectory) -> Recipe:
    """For a recipe that `run` stores, update each missing path whose file was moved together with the run."""
    directory = run.read_manifest().directory

    def locate_path(key: str, value: str) -> str:
        path = Path(value).expanduser()
        if _is_preset_name(key, value) or path.exists():
            return value
        return next((str(each) for each in run.get_moved_paths(path, directory) if each.exists()), value)

    return make_paths_absolute(map_paths(recipe, locate_path))


def follow_moved_paths(stored: Recipe, given: Recipe, run: RunDirectory) -> Recipe:
    """Return `stored` with the path from `given` for each input that has moved. Both need absolute paths.

    An input has moved if its stored path no longer exists, or if it was copied together with the run. Its
    content is verified separately, by fingerprint.
    """
    given_paths, directory = get_paths(given), run.read_manifest().directory

    def follow_path(key: str, value: str) -> str:
        path, given_path = Path(value), Path(given_paths.get(key, ""))
        if not (path.is_absolute() and given_path.is_absolute()):
            return value
        has_moved = not path.exists() or given_path in run.get_moved_paths(path, directory)
        return str(given_path) if has_moved else value

    return map_paths(stored, follow_path)
