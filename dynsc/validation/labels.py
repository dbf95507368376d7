"""Reading a directory of labeled clips: `clips.tsv`, `faults.tsv` and the videos that they name."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import numpy as np

from dynsc.errors import DynscError
from dynsc.perception.trajectory import Trajectory
from dynsc.utils.tables import Row, read_table, resolve_relative_path

Group = Literal["camera", "clean", "faulty"]
GROUPS: dict[str, Group | None] = {"camera": "camera", "0": "clean", "1": None, "2": "faulty", "3": "faulty"}
"""By grade. Grade 1 is uncertain, and is excluded."""
FAULT_KINDS = ("appear", "vanish", "morph", "drift")
PROPS = frozenset({"ball", "bat", "towel", "sword", "papers", "kite"})
"""Their faults are excluded from the recall, as `drift` is."""
TOLERANCE_SECONDS = 0.5
TOLERANCE_DISTANCE = 0.1
"""From a fault's position to a track's box, in fractions of the frame's width and height."""


@dataclass(frozen=True)
class LabelledFault:
    kind: str
    subject: str
    start: float
    end: float
    x: float
    y: float

    def contains_time(self, seconds: np.ndarray | float) -> np.ndarray:
        return np.asarray(
            (self.start - TOLERANCE_SECONDS <= seconds) & (seconds <= self.end + TOLERANCE_SECONDS)
        )

    def is_near(self, trajectory: Trajectory) -> bool:
        boxes, position = trajectory.boxes[self.contains_time(trajectory.times)], np.array([self.x, self.y])
        offsets = position - position.clip(boxes[:, :2], boxes[:, 2:])
        return bool((np.linalg.norm(offsets, axis=1) <= TOLERANCE_DISTANCE).any())


@dataclass(frozen=True)
class LabelledClip:
    path: Path
    group: Group
    scene: str
    """Clips of one scene share a prompt or a first frame, and stay on one side of every split."""
    faults: list[LabelledFault] = field(default_factory=list)
    """Those that count in the recall."""


def read_labels(directory: Path) -> list[LabelledClip]:
    """The clips that count in the measures, in the order of `clips.tsv`."""
    table = directory / "clips.tsv"
    clips: dict[Path, LabelledClip | None] = {}
    for row in read_table(table, {"file": (), "grade": ()}, {"scene": ()}):
        path, grade = (
            resolve_relative_path(table, row.cells["file"]),
            row.cells["grade"].lower().removesuffix(".0"),
        )
        if grade not in GROUPS:
            raise _build_error(table, row, f"grade must be one of {', '.join(GROUPS)}, not '{grade}'")
        if path in clips:
            raise _build_error(table, row, f"{path.name} is listed twice")
        group = GROUPS[grade]
        if group and not path.is_file():
            raise _build_error(table, row, f"there is no file {path}")
        clips[path] = group and LabelledClip(path, group, row.cells["scene"].casefold() or path.name)

    table = directory / "faults.tsv"
    required = dict.fromkeys(("file", "kind", "start_seconds", "end_seconds", "x", "y"), ())
    for row in read_table(table, required, {"subject": ()}):
        path, fault = resolve_relative_path(table, row.cells["file"]), _parse_fault(table, row)
        if path not in clips:
            raise _build_error(table, row, f"{path.name} is not in clips.tsv")
        clip = clips[path]
        if clip and clip.group != "faulty":
            raise _build_error(table, row, f"{path.name} has a fault, so its grade must be 1, 2 or 3")
        if clip and fault.kind != "drift" and fault.subject not in PROPS:
            clip.faults.append(fault)
    if not any(clips.values()):
        raise DynscError(f"{directory / 'clips.tsv'} lists no clip of grade camera, 0, 2 or 3")
    return list(filter(None, clips.values()))


def _parse_fault(table: Path, row: Row) -> LabelledFault:
    def parse_number(column: str, lowest: float, highest: float) -> float:
        try:
            value = float(row.cells[column].replace(",", "."))
        except ValueError:
            value = math.nan
        if not lowest <= value <= highest:
            expected = f"a number from {lowest:g} to {highest:g}"
            raise _build_error(table, row, f"{column} must be {expected}, not '{row.cells[column]}'")
        return value

    kind = row.cells["kind"].lower()
    if kind not in FAULT_KINDS:
        raise _build_error(table, row, f"kind must be one of {', '.join(FAULT_KINDS)}, not '{kind}'")
    start = parse_number("start_seconds", 0, math.inf)
    end = parse_number("end_seconds", start, math.inf)
    return LabelledFault(
        kind, row.cells["subject"].lower(), start, end, parse_number("x", 0, 1), parse_number("y", 0, 1)
    )


def _build_error(table: Path, row: Row, problem: str) -> DynscError:
    return DynscError(f"{table}, {row.location}: {problem}")
