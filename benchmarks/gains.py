"""The reported gain of a recipe over several seeds, and of its reward with parts left out.

    python -m benchmarks.gains RECIPE OUT [key=value ...] [--seeds N ...] [--ablate]

An ablation has no local credit, which would train on events whatever the costs.
Finished runs in OUT are only read.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from statistics import fmean

from dynsc.results import METRICS
from dynsc.runs.directory import RunDirectory
from dynsc.runs.summary import RunSummary

ABLATIONS = {
    "local": ["stages.0.reward.costs=[sr,mad]"],
    "global": ["stages.0.reward.costs=[wfd,mrd]"],
    "no-reference": ["stages.0.objective={reference_weight: 0, drift_limit: null}"],
}


def train_recipe(recipe: str, overrides: list[str], output_directory: Path) -> RunSummary:
    command = [
        sys.executable,
        "-m",
        "dynsc_console",
        "train",
        recipe,
        *overrides,
        "--out",
        str(output_directory),
    ]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return RunSummary.read(RunDirectory(output_directory).summary)


def describe_summaries(summaries: list[RunSummary]) -> str:
    reports = [summary.stages[-1].comparison for summary in summaries]
    changes = (
        f"{name} {fmean(report.means[name].ratio for report in reports) - 1:+.0%}"
        for name in (*METRICS, *reports[0].guards)
    )
    return (
        f"mean gain {fmean(summary.gain.mean for summary in summaries):.1%}, "
        f"{sum(summary.valid for summary in summaries)} of {len(summaries)} valid; {', '.join(changes)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("out", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--ablate", action="store_true")
    options = parser.parse_intermixed_args()
    common = [*options.overrides, *["stages.0.objective.local_credit=0"] * options.ablate]
    for name, overrides in ({"combined": []} | (ABLATIONS if options.ablate else {})).items():
        summaries = []
        for seed in options.seeds:
            run = train_recipe(
                options.recipe, [f"seed={seed}", *common, *overrides], options.out / f"{name}-{seed}"
            )
            stage = run.stages[-1]
            ending = f"update {stage.update} of {run.updates}" + (
                f", {stage.stop.kind}" if stage.stop else ""
            )
            print(
                f"{name}, seed {seed}, {run.seconds:.0f} s, {ending}. {stage.comparison.describe_verdict()}",
                flush=True,
            )
            summaries.append(run)
        print(f"{name}: {describe_summaries(summaries)}\n")


if __name__ == "__main__":
    main()
