"""Saving rollouts for the user to inspect."""

import json
from collections.abc import Sequence

import numpy as np

from dynsc.exchange.artifacts import ArtifactStore
from dynsc.exchange.messages import Rollout
from dynsc.prompts import Prompt
from dynsc.runs.layout import StageDirectory
from dynsc.runs.rollout_previews import RolloutPreview, save_rollout_preview
from dynsc.utils.files import write_text
from dynsc_trainer.nft.prompts import RolloutRequest


def save_group_preview(
    directory: StageDirectory,
    artifacts: ArtifactStore,
    update: int,
    prompt: Prompt,
    rollouts: Sequence[Rollout],
    rewards: np.ndarray,
) -> None:
    """Save the best and the worst of one group's `rollouts`, by training `rewards` of shape (group,)."""
    ranked = [
        (reward if rollout.score.status == "scored" else -np.inf, rollout)
        for reward, rollout in zip(rewards, rollouts, strict=True)
        if rollout.score.status != "failed"
    ]
    if not ranked:
        return
    ranked.sort(key=lambda pair: pair[0])
    best, worst = ranked[-1][1], ranked[0][1]
    scores = [rollout.score.model_copy(update={"appearance": None}) for rollout in (best, worst)]
    preview = RolloutPreview(update=update, prompt=prompt.text, best=scores[0], worst=scores[1])
    save_rollout_preview(directory, preview, *(artifacts.get_path(str(each.video)) for each in (best, worst)))


def save_no_subject_samples(
    directory: StageDirectory,
    artifacts: ArtifactStore,
    requests: Sequence[RolloutRequest],
    rollouts: Sequence[Rollout],
) -> None:
    """Save the videos of `rollouts`, and a `videos.jsonl` with the prompt and seed of each."""
    lines = []
    for index, ((prompt, seed), rollout) in enumerate(zip(requests, rollouts, strict=True)):
        file_name = f"{index:04d}.mp4"
        artifacts.copy_artifact(str(rollout.video), directory.no_subject_samples / file_name)
        lines.append(json.dumps({"video": file_name, "prompt": prompt.text, "seed": seed}) + "\n")
    write_text(directory.no_subject_samples / "videos.jsonl", "".join(lines))
