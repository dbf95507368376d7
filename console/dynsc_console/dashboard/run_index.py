"""Discovery of runs under the given directories. A request can only select one of these, by its name."""

import os
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from natsort import natsorted

from dynsc.errors import DynscError
from dynsc.runs.directory import RunDirectory
from dynsc.utils.terminal import escape_control_characters
from dynsc_console.dashboard.runs import RunReader, RunSnapshot

MAX_DEPTH = 3
MAX_SCAN_TIME_FRACTION = 0.05
"""The largest fraction of wall time that is spent on scanning the directories again."""


class NotFoundError(DynscError):
    """A request names a run, a stage or a video that does not exist."""


def _is_run_directory(path: Path) -> bool:
    run = RunDirectory(path)
    return all(map(os.path.isfile, (run.manifest, run.config)))


def _find_runs(path: Path, depth: int = MAX_DEPTH) -> Iterator[Path]:
    """A symlink can be a run, but the scan does not descend through one."""
    if _is_run_directory(path):
        yield path
    elif depth == MAX_DEPTH or (depth and not path.is_symlink()):
        with suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if not entry.name.startswith(".") and os.path.isdir(entry):  # noqa: PTH112 (it never raises)
                    yield from _find_runs(Path(entry), depth - 1)


class RunIndex:
    def __init__(self, roots: Sequence[Path]) -> None:
        for root in roots:
            if not root.is_dir():
                raise DynscError(
                    f"{root} is not a directory; expected a run directory, or a parent of run directories"
                )
        self.roots = list(dict.fromkeys(Path(os.path.abspath(root)) for root in roots))  # noqa: PTH100 (keeps links' names)
        self._readers: dict[str, RunReader] = {}
        self._lock, self._next_scan_time = threading.Lock(), 0.0

    def list_names(self) -> list[str]:
        with self._lock:
            start_time = time.monotonic()
            if start_time >= self._next_scan_time:
                readers_by_path = {reader.directory.root: reader for reader in self._readers.values()}
                self._readers = {
                    name: readers_by_path.get(path) or RunReader(RunDirectory(path))
                    for name, path in self._scan_roots().items()
                }
                self._next_scan_time = start_time + (time.monotonic() - start_time) / MAX_SCAN_TIME_FRACTION
            return natsorted(self._readers)

    def _scan_roots(self) -> dict[str, Path]:
        short_names = {
            path: path.relative_to(root.parent if path == root or len(self.roots) > 1 else root).as_posix()
            for root in self.roots
            for path in _find_runs(root)
        }
        name_counts = Counter(short_names.values())
        return {
            escape_control_characters(name if name_counts[name] == 1 else str(path)): path
            for path, name in short_names.items()
        }

    @property
    def is_single_run(self) -> bool:
        return len(self.roots) == 1 and _is_run_directory(self.roots[0])

    def read_run(self, name: str) -> RunSnapshot:
        if name not in self._readers:
            self.list_names()
        if not (reader := self._readers.get(name)):
            raise NotFoundError(f"there is no run named '{name}'")
        return reader.read_snapshot(name)

    def read_all_runs(self) -> tuple[list[RunSnapshot], dict[str, str]]:
        """Return the readable runs, and the error message of each other run by its name."""
        runs, errors = [], {}
        for name in self.list_names():
            try:
                runs.append(self.read_run(name))
            except DynscError as error:
                errors[name] = str(error)
        return runs, errors
