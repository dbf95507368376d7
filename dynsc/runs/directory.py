"""Creating, locking and opening a run directory, through its `run.json` and `config.yaml`."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout
from pydantic import BaseModel

from dynsc.config.recipe import Recipe, format_default_stage_name
from dynsc.errors import DynscError
from dynsc.runs.layout import RunLayout
from dynsc.runs.migrations import (
    RUN_FORMAT,
    migrate_manifest,
    migrate_recipe,
    report_parse_errors,
    require_format,
)
from dynsc.utils.files import TEMPORARY_PATTERNS, TEMPORARY_PREFIX, remove_path, write_text

ROOT_TEMPORARY_PATTERN = f"{TEMPORARY_PREFIX}{'[0-9a-f]' * 32}*"
"""Matches only the names that `write_atomically` creates, because users keep their files in the root too."""
MANAGED_DIRECTORIES = ("stages", "checkpoints", "adapter", "samples", "cache", "artifacts", "scans")


class Manifest(BaseModel):
    """`run.json`: the recipe and the inputs that a run was trained with."""

    format: int = RUN_FORMAT
    created_format: int = RUN_FORMAT
    """The format in which the run was created."""
    directory: str | None = None
    """The run directory's absolute path when the recipe's paths were made absolute."""
    inputs: dict[str, str]
    """Content fingerprints of the files and models that the recipe names."""
    recipe: dict[str, Any]
    """As the last trainer accepted it. `config.yaml` differs once the user has edited that file."""


class RunDirectory(RunLayout):
    @contextmanager
    def acquire_lock(self, recipe: Recipe, fingerprints: dict[str, str]) -> Iterator[None]:
        """Lock the directory for one trainer. If it has no run, create one from the arguments."""
        self.require_run_or_empty()
        self.root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.lock, blocking=False)
        try:
            lock.acquire()
        except Timeout:
            raise DynscError(f"another trainer is running in {self.root}") from None
        try:
            if not self.exists():
                self.write_recipe(recipe, fingerprints)
            for path in self._find_temporary_files():
                remove_path(path)
            yield
        finally:
            lock.release()

    def _find_temporary_files(self) -> list[Path]:
        """Those of a killed trainer. Directories that the user added are not searched."""
        nested = [f"{name}/**/{pattern}" for name in MANAGED_DIRECTORIES for pattern in TEMPORARY_PATTERNS]
        return [path for pattern in (ROOT_TEMPORARY_PATTERN, *nested) for path in self.root.glob(pattern)]

    def require_run_or_empty(self) -> None:
        """Raise `DynscError` if the directory has foreign files and no run. Writes nothing."""
        if self.root.is_file():
            raise DynscError(f"{self.root} is a file; --out needs a directory")
        if self.exists():
            self.read_manifest()
        elif foreign := sorted(path.name for path in self.root.glob("*") if not self._is_leftover(path)):
            raise DynscError(
                f"{self.root} holds other files and no run, such as {foreign[0]}; "
                "choose a new or empty directory"
            )

    def _is_leftover(self, path: Path) -> bool:
        """Whether a trainer wrote `path`, and was killed before it wrote `config.yaml`."""
        if path == self.manifest:
            return self.has_own_manifest()
        if path == self.lock:
            return path.is_file() and not path.stat().st_size
        return path.match(ROOT_TEMPORARY_PATTERN)

    def has_own_manifest(self) -> bool:
        """Return whether dynsc, and not another program, wrote `run.json`."""
        return self._read_own_manifest() is not None

    def _read_own_manifest(self) -> dict[str, Any] | None:
        try:
            stored = json.loads(self.manifest.read_bytes())
        except (ValueError, FileNotFoundError, IsADirectoryError):  # fmt: skip
            return None
        is_own = isinstance(stored, dict) and "format" in stored and isinstance(stored.get("inputs"), dict)
        return stored if is_own else None

    def _read_versioned_manifest(self) -> dict[str, Any]:
        if not self.exists():
            raise DynscError(f"{self.root} is not a run directory")
        if (stored := self._read_own_manifest()) is None:
            raise DynscError(f"{self.manifest} is damaged, or dynsc did not write it")
        require_format(stored, self.manifest, RUN_FORMAT)
        return stored

    def read_manifest(self) -> Manifest:
        """Return `run.json` in the current format."""
        stored = self._read_versioned_manifest()
        if stored["format"] < RUN_FORMAT:
            recipe = self.read_config()
            with report_parse_errors(self.root):
                stored = migrate_manifest(stored, recipe, self._list_adapter_paths(recipe["stages"]))
        with report_parse_errors(self.manifest):
            return Manifest.model_validate(stored)

    def _list_adapter_paths(self, stages: list[dict[str, Any]]) -> list[Path]:
        names = [
            stage.get("name") or format_default_stage_name(stage["kind"], stage["clip_seconds"])
            for stage in stages[:-1]
        ]
        return [*(self.get_stage_directory(name, last=False).adapter for name in names), self.adapter]

    def read_config(self) -> dict[str, Any]:
        """Return `config.yaml` in the current format, including the user's edits."""
        stored_format = self._read_versioned_manifest()["format"]
        with report_parse_errors(self.config):
            return migrate_recipe(dict(yaml.safe_load(self.config.read_bytes())), stored_format)

    def read_recipe(self) -> Recipe:
        """Return `config.yaml` as a recipe. Keys that are newer than the run take their defaults."""
        with report_parse_errors(self.config):
            return Recipe.model_validate(self.read_config())

    def write_recipe(self, recipe: Recipe, fingerprints: dict[str, str]) -> None:
        """Record the recipe that training uses from now on, and add `fingerprints` to the stored ones."""
        config = recipe.model_dump(mode="json")
        config_text = yaml.safe_dump(config, sort_keys=False, allow_unicode=True)
        manifest = Manifest(directory=str(self.root.resolve()), inputs=fingerprints, recipe=config)
        # In both orders, a kill between the two writes leaves a directory that the same command accepts.
        if self.exists():
            stored = self.read_manifest()
            manifest.created_format, manifest.inputs = stored.created_format, stored.inputs | fingerprints
            if yaml.safe_load(self.config.read_bytes()) != config:  # otherwise keep the user's comments
                write_text(self.config, config_text)
        write_text(self.manifest, manifest.model_dump_json(indent=2))
        if not self.config.exists():
            write_text(self.config, config_text)

    def get_moved_paths(self, path: Path, recorded_directory: str | None) -> list[Path]:
        """Return the candidate locations of an input at `path` that was moved together with the run.

        Args:
            path: As stored. A relative path has no recorded working directory, so each ancestor is tried.
            recorded_directory: `Manifest.directory`.
        """
        root = self.root.resolve()
        if not path.is_absolute():
            return [parent / path for parent in root.parents]
        if recorded_directory is None:
            return []
        return [Path(os.path.normpath(root / os.path.relpath(path, recorded_directory)))]
