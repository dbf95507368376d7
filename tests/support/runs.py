"""Small runs of the real loop."""

import json

import yaml

from dynsc.config.recipe import Recipe
from dynsc.runs.recipes import load_recipe

GAIN_OFFSET = 100
"""What the `valid_gains` fixture adds to each gain."""
SHORT = [
    "updates=4",
    "stages.0.groups=2",
    "stages.0.group_size=3",
    "stages.0.checkpoint_every=2",
    "stages.0.sampler.steps=4",
    "stages.0.objective.skip_noisiest=1",
    "stages.0.steering.baseline_videos=6",
    "stages.0.evaluation={every: 2, select_videos: 6, report_videos: 6, sampler: {steps: 4}}",
]
"""Overrides that cut the demo down to a few seconds."""


def load_short_demo(*overrides):
    return load_recipe("demo", [*SHORT, *overrides])


def load_tiny_demo(*overrides):
    """The least work that goes through every step of an nft stage. It is for `MockWorker`."""
    stage = (
        "{clip_seconds: 1, groups: 1, group_size: 2, checkpoint_every: 1, lora: {rank: 1, alpha: 2, "
        "targets: [proj_out]}, objective: {timesteps: 1}, optimizer: {cooldown: 0}, steering: "
        "{baseline_videos: 4}, evaluation: {select_videos: 4, report_videos: 4}}"
    )
    return load_short_demo("updates=2", "video={height: 16, width: 16}", f"stages.0={stage}", *overrides)


def edit_config(run, *overrides):
    """Change `config.yaml` as a user would, and return it as a recipe."""
    recipe = load_recipe(str(run.config), overrides)
    run.config.write_text(yaml.safe_dump(recipe.model_dump(mode="json")))
    return recipe


def create_curriculum_recipe(*stages, **top):
    """Each stage is an sft one, or changes to the short demo's."""
    demo = load_short_demo("updates=2").model_dump()
    listed = [stage if stage.get("kind") == "sft" else demo["stages"][0] | stage for stage in stages]
    return Recipe.model_validate(demo | {"stages": listed} | top)


def read_log_rows(run):
    """The log's rows, without the times, which differ from run to run."""
    return [
        json.loads(line) | {"seconds": None, "timing": None} for line in run.metrics.read_text().splitlines()
    ]


def dump_stage_summaries(summary):
    return [stage.model_dump(exclude={"seconds"}) for stage in summary.stages]


def snapshot_directory(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
