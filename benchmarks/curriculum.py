"""The curriculum against training at 30 s directly: python -m benchmarks.curriculum OUT [SEED ...]

One arm is `demo-curriculum` with half of its updates. The other is its last stage alone, with the first
stage's optimizer and as many updates as cost the same FLOPs in rollouts and training. Both are reported at
30 s. Finished runs in OUT are only read.
"""

import sys
from pathlib import Path
from statistics import fmean

import yaml

from dynsc import run_training
from dynsc.config.recipe import Recipe
from dynsc.runs.recipes import load_recipe
from dynsc.runs.summary import RunSummary
from dynsc.utils.files import write_text
from dynsc_trainer.planning import estimate_recipe

HALVED_OVERRIDES = (
    "stages.0={updates: 20, evaluation: {every: 10, report_videos: 2}}",
    "stages.1={updates: 8, evaluation: {select_videos: 48, report_videos: 2}}",
    "stages.2={updates: 6, steering: {baseline_videos: 24}, evaluation: {every: 99, select_videos: 24}}",
)


def count_update_flops(recipe: Recipe) -> float:
    """Without the baselines and evaluations, which is what twice as many updates would add."""
    twice = tuple(
        stage.model_copy(update={"updates": 2 * recipe.get_update_count(stage)}) for stage in recipe.stages
    )
    once, doubled = (
        sum(
            stage.flops_by_part[part]
            for stage in estimate_recipe(each).stages
            for part in ("rollouts", "training")
        )
        for each in (recipe, recipe.model_copy(update={"stages": twice}))
    )
    return doubled - once


def create_recipes(seed: int) -> dict[str, Recipe]:
    curriculum = load_recipe("demo-curriculum", [f"seed={seed}", *HALVED_OVERRIDES])

    def create_direct_recipe(updates: int) -> Recipe:
        changes = {"updates": updates, "optimizer": curriculum.stages[0].optimizer}
        return curriculum.model_copy(update={"stages": (curriculum.stages[-1].model_copy(update=changes),)})

    return {
        "curriculum": curriculum,
        "direct": create_direct_recipe(
            round(count_update_flops(curriculum) / count_update_flops(create_direct_recipe(1)))
        ),
    }


def main(output_directory: Path, seeds: list[int]) -> None:
    results: dict[str, list[RunSummary]] = {"curriculum": [], "direct": []}
    for seed in seeds:
        for name, recipe in create_recipes(seed).items():
            recipe_path = output_directory / f"{name}-{seed}.yaml"
            write_text(recipe_path, yaml.safe_dump(recipe.model_dump(mode="json")))
            results[name].append(run_training(recipe_path, recipe_path.with_suffix(""), device="cpu").summary)
    for name, recipe in create_recipes(0).items():
        print(f"\n{name}: {recipe.total_updates} updates, {count_update_flops(recipe) / 1e12:.1f} TFLOP")
        for seed, summary in zip(seeds, results[name], strict=True):
            print(f"  seed {seed}: {summary.stages[-1].comparison.describe_verdict()}")
        print(f"  mean gain {fmean(summary.gain.mean for summary in results[name]):.1%}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), list(map(int, sys.argv[2:])) or [0, 1, 2])
