"""Loading a recipe for a run: from a YAML file, or as a run directory stores it."""

from collections.abc import Sequence

from dynsc.config.loader import apply_overrides, find_recipe_file, parse_recipe, read_recipe_file
from dynsc.config.recipe import Recipe
from dynsc.runs.directory import RunDirectory
from dynsc.runs.migrations import keep_format_1_defaults
from dynsc.runs.recipe_paths import follow_moved_paths, locate_paths


def load_recipe(name: str, overrides: Sequence[str] = (), run: RunDirectory | None = None) -> Recipe:
    """Load and validate a recipe.

    Args:
        name: A YAML file, a run's `config.yaml`, or the name of a shipped recipe.
        overrides: Strings of the form `dotted.key=value`.
        run: The directory that the recipe will train in, whose format determines some defaults.
    """
    config, path = read_recipe_file(name), find_recipe_file(name)
    owner = RunDirectory(path.parent)
    if path == owner.config and owner.has_own_manifest():
        stored = locate_paths(parse_recipe(name, owner.read_config()), owner)
        values = apply_overrides(stored.model_dump(mode="json"), overrides)
    else:
        values = apply_overrides(config, overrides)
    recipe = parse_recipe(name, values)
    if run and run.exists() and run.read_manifest().created_format == 1:
        return parse_recipe(name, keep_format_1_defaults(values, run.read_recipe().model_dump()))
    return recipe


def read_configured_recipe(run: RunDirectory) -> Recipe:
    """Return the recipe in `config.yaml`, which the user may have edited."""
    return locate_paths(run.read_recipe(), run)


def read_trained_recipe(run: RunDirectory) -> Recipe:
    """Return the recipe that the last trainer accepted, with the moved paths of `config.yaml`."""
    configured = read_configured_recipe(run)
    trained = locate_paths(Recipe.model_validate(run.read_manifest().recipe), run)
    return follow_moved_paths(trained, configured, run)
