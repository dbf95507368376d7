"""Differences between two recipes, and the keys that may change once a run has started."""

from collections.abc import Collection
from typing import Any, NamedTuple

from dynsc.config.recipe import Recipe, get_stage_name
from dynsc.utils.schema import flatten_mapping

MUTABLE_TOP_LEVEL_KEYS = ("zero", "allow_uncalibrated_preset")
MUTABLE_COMMON_KEYS = (
    "updates",
    "optimizer",
    "checkpoint_every",
    "gradient_checkpointing",
    "micro_batch",
    "fsdp",
    "context_parallel",
)
MUTABLE_STAGE_KEYS = {
    "nft": (
        *MUTABLE_COMMON_KEYS,
        *(
            "groups",
            "group_size",
            "lag",
            "preview_every",
            "guidance_interval",
            "sampler",
            "objective",
            "reward",
            "steering",
            "evaluation",
        ),
    ),
    "sft": (
        *MUTABLE_COMMON_KEYS,
        *("fluxflow", "caption_dropout", "compile"),
        *("footage.max_unreadable", "footage.readers", "footage.scans"),
    ),
}
"""Of a stage that has a checkpoint and no result. A name includes all keys under it."""


class RecipeChange(NamedTuple):
    stage_index: int | None
    """None for a top-level key."""
    key: str
    """Within the stage."""
    stored: Any
    given: Any

    def __str__(self) -> str:
        prefix = "" if self.stage_index is None else f"stages.{self.stage_index}."
        return f"{prefix}{self.key} is {self.stored} there and {self.given} here"

    def matches_keys(self, names: Collection[str]) -> bool:
        return any(f"{self.key}.".startswith(f"{name}.") for name in names)


def list_changes(stored: Recipe, given: Recipe) -> list[RecipeChange]:
    """A stage's `name` and `updates` are compared as they take effect."""
    if len(stored.stages) != len(given.stages):
        return [RecipeChange(None, "the number of stages", len(stored.stages), len(given.stages))]
    changes = []
    for (index, old), new in zip(
        _flatten_sections(stored).items(), _flatten_sections(given).values(), strict=True
    ):
        changes += [
            RecipeChange(index, key, old.get(key), new.get(key))
            for key in old | new
            if old.get(key) != new.get(key)
        ]
    return changes


def _flatten_sections(recipe: Recipe) -> dict[int | None, dict[str, Any]]:
    sections: dict[int | None, dict[str, Any]] = {
        None: recipe.model_dump(mode="json", exclude={"stages", "updates"})
    }
    for index, stage in enumerate(recipe.stages):
        sections[index] = stage.model_dump(mode="json") | {
            "name": get_stage_name(stage),
            "updates": recipe.get_update_count(stage),
        }
    return {index: dict(flatten_mapping(section, ".")) for index, section in sections.items()}
