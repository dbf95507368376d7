"""Shipped recipes, prompts and the built-in generator's weights."""

from pathlib import Path

ROOT = Path(__file__).parent
BUILTIN_PREFIX = "builtin:"


def resolve_path(name: str, kind: str) -> Path:
    """Map `builtin:NAME` to the shipped file or directory of that kind; any other name is a path."""
    if name.startswith(BUILTIN_PREFIX):
        return ROOT / kind / name.removeprefix(BUILTIN_PREFIX)
    return Path(name).expanduser()


def list_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted((ROOT / "recipes").glob("*.yaml"))}
