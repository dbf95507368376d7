"""A stage's prompt lists, and the prompt and seed of each video that it samples."""

import hashlib
import json
import random
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from pathlib import Path
from typing import Literal, NamedTuple, Self

from dynsc.config.nft import NftStage, PromptFiles
from dynsc.config.recipe import Recipe
from dynsc.errors import DynscError
from dynsc.prompts import Prompt, read_image, read_prompts, require_images
from dynsc.utils.files import hash_file
from dynsc.utils.hashing import derive_seed


@dataclass(frozen=True)
class PromptSets:
    train: list[Prompt]
    select: list[Prompt]
    report: list[Prompt]
    fingerprint: str
    """Of the texts and of the images' content."""

    @classmethod
    def from_files(cls, files: PromptFiles, needs_image: bool) -> Self:
        """Read the three lists. Raises `DynscError` if they overlap, or an image can't be decoded."""
        splits = {name: read_prompts(file) for name, file in files}
        for prompts in splits.values():
            require_images(prompts, needs_image)
        images = {prompt.image for prompts in splits.values() for prompt in prompts if prompt.image}
        for image in sorted(images):
            read_image(image, height=1, width=1)
        digests = {image: hash_file(image) for image in images}
        _require_disjoint_splits(splits, digests)
        content = {
            name: [[text, digests[image]] if image else text for text, image in prompts]
            for name, prompts in splits.items()
        }
        return cls(**splits, fingerprint=hashlib.sha256(json.dumps(content).encode()).hexdigest())


def _require_disjoint_splits(splits: dict[str, list[Prompt]], digests: dict[Path, str]) -> None:
    def get_key(prompt: Prompt) -> str:
        """A first frame determines most of a video, so it must be held out regardless of its text."""
        return digests[prompt.image] if prompt.image else prompt.text.casefold()

    errors = []
    for first, second in combinations(splits, 2):
        keys = set(map(get_key, splits[first]))
        shared = dict.fromkeys(
            f"'{each.image or each.text}'" for each in splits[second] if get_key(each) in keys
        )
        if shared:
            errors.append(
                f"prompts.{second} must be held out, but prompts.{first} also has {', '.join(shared)}"
            )
    if errors:
        raise DynscError("; ".join(errors))


class RolloutRequest(NamedTuple):
    """One video."""

    prompt: Prompt
    seed: int


class PromptSampler:
    """Every prompt and seed of a stage, as a pure function of the recipe."""

    def __init__(self, recipe: Recipe, stage: NftStage, prompts: PromptSets) -> None:
        self._stage, self._prompts = stage, prompts
        self._seed, self._update_count = recipe.get_stage_seed(stage), recipe.get_update_count(stage)

    def _get_training_prompt(self, index: int) -> Prompt:
        prompts = self._prompts.train
        epoch, position = divmod(index, len(prompts))
        return prompts[_get_epoch_permutation(len(prompts), self._seed, epoch)[position]]

    def get_training_requests(self, update: int) -> list[RolloutRequest]:
        """Return the videos of `update`, counted from 1, group after group."""
        stage = self._stage
        return [
            RolloutRequest(
                self._get_training_prompt((update - 1) * stage.groups + group),
                derive_seed(self._seed, update, group, member),
            )
            for group in range(stage.groups)
            for member in range(stage.group_size)
        ]

    def get_baseline_requests(self) -> list[RolloutRequest]:
        """Return the videos that calibrate the constraint controller."""
        return [
            RolloutRequest(self._get_training_prompt(index), derive_seed(self._seed, "baseline", index))
            for index in range(self._stage.steering.baseline_videos)
        ]

    def get_held_out_requests(self, split: Literal["select", "report"]) -> list[RolloutRequest]:
        """Return the videos of an evaluation on `split`. They are the same for every policy."""
        prompts = getattr(self._prompts, split)
        return [
            RolloutRequest(prompts[index % len(prompts)], derive_seed(self._seed, split, index))
            for index in range(getattr(self._stage.evaluation, f"{split}_videos"))
        ]

    def list_used_prompts(self) -> list[Prompt]:
        """Return every prompt that the stage needs encoded, with repeats."""
        training_count = min(self._update_count * self._stage.groups, len(self._prompts.train))
        requests = self.get_baseline_requests()
        requests += self.get_held_out_requests("select") + self.get_held_out_requests("report")
        return [*map(self._get_training_prompt, range(training_count)), *(each.prompt for each in requests)]


@lru_cache(maxsize=2)
def _get_epoch_permutation(count: int, seed: int, epoch: int) -> list[int]:
    return random.Random(derive_seed(seed, "prompts", epoch)).sample(range(count), count)
