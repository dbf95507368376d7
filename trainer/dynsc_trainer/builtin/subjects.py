"""The built-in generator's subjects, their combinations, and the prompts that name them."""

import random
from itertools import combinations, permutations, product

COLORS = {
    "red": (235, 55, 50),
    "green": (50, 205, 70),
    "blue": (55, 100, 250),
    "yellow": (250, 220, 45),
    "pink": (245, 90, 225),
    "cyan": (60, 225, 235),
}
SHAPES = ("circle", "square", "triangle")
SUBJECTS = tuple(product(COLORS, SHAPES))
MAX_SUBJECTS = 3
HELD_OUT_COUNTS = {"select": 64, "report": 128}

Combination = tuple[int, ...]
"""Indices into SUBJECTS."""


def format_caption(combination: Combination) -> str:
    """Return a prompt such as "a red circle and a blue square"."""
    *others, last = ("a {} {}".format(*SUBJECTS[subject]) for subject in combination)
    return f"{', '.join(others)} and {last}" if others else last


def split_combinations() -> dict[str, list[Combination]]:
    """Partition the combinations of two or three colors into `train`, `select` and `report`."""
    subject_sets = [
        combination
        for size in (2, MAX_SUBJECTS)
        for combination in combinations(range(len(SUBJECTS)), size)
        if len({SUBJECTS[subject][0] for subject in combination}) == size
    ]
    random.Random(0).shuffle(subject_sets)
    held_out = {name: [subject_sets.pop() for _ in range(count)] for name, count in HELD_OUT_COUNTS.items()}
    return {"train": subject_sets, **held_out}


def list_training_combinations() -> list[Combination]:
    """Return every permutation of the `train` combinations, and each subject alone."""
    ordered = [order for combination in split_combinations()["train"] for order in permutations(combination)]
    return ordered + [(subject,) for subject in range(len(SUBJECTS))]
