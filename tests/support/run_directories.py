"""Run directories in any state, written without training."""

import json
import random
import tempfile
import time
from functools import cache
from pathlib import Path

from dynsc.metrics.gain import compare_scores
from dynsc.metrics.guards import GUARDS
from dynsc.results import METRICS
from dynsc.runs.directory import RunDirectory
from dynsc.runs.recipes import load_recipe
from dynsc.runs.rollout_previews import RolloutPreview, save_rollout_preview
from dynsc.runs.status import QueueStatus, RunStatus
from dynsc.runs.summary import RunSummary, StageSummary
from dynsc.video.encode import write_video
from tests.support.drawing import create_steady_shapes, create_vanishing_shapes, render_video
from tests.support.scores import create_score

HTML = '<img src=x onerror="window.hacked=1"><b>bold &amp; "quoted"'
TIMING = {"rollouts": 6.0, "training": 3.0, "evaluation": 0.0}
EVALUATION_SECONDS = 32.0


@cache
def create_comparison(gain=0.3, motion=0.1, noise=0.1):
    """A `motion` far from 0.1 violates that guard."""
    base = [create_score(1, index) for index in range(20)]
    return compare_scores(
        base, [create_score(1 - gain + noise * (-1) ** n, n, motion=motion) for n in range(20)]
    )


def create_log_row(update, reward=-1.0, evaluation=None, stage="nft-5s"):
    """An update takes 10 s."""
    noise = random.Random(update)
    values = {
        "update": update,
        "stage": stage,
        "seconds": 10.0 * update,
        "reward": reward,
        "metrics": {name: noise.random() for name in METRICS},
        "no_subjects": 0.0,
        "failed": 0.0,
        "tied_groups": 0.0,
        "drift": {name: noise.gauss(0, 0.02) for name in GUARDS},
        "grad_norm": noise.random(),
        "loss": noise.random(),
        "reference_drift": noise.random(),
        "timing": TIMING,
    }
    return values | ({"evaluation": evaluation.model_dump()} if evaluation else {})


def start_run(root, *overrides, recipe="demo"):
    if recipe == "demo":
        overrides = ["updates=60", "stages.0.evaluation.every=20", *overrides]
    run = RunDirectory(root)
    with run.acquire_lock(load_recipe(recipe, overrides), {}):
        return run


def write_log_rows(run, first, last, evaluations=None, stage="nft-5s"):
    """`evaluations` maps updates to comparisons. The reward rises."""
    evaluations, lines = evaluations or {}, []
    for update in range(first, last + 1):
        values = create_log_row(update, -1 + update / (update + 50), evaluations.get(update), stage)
        values["seconds"] += EVALUATION_SECONDS * sum(evaluated <= update for evaluated in evaluations)
        if update in evaluations:
            values["timing"] = TIMING | {"evaluation": EVALUATION_SECONDS}
        lines.append(json.dumps(values) + "\n")
    with run.metrics.open("a") as file:
        file.writelines(lines)


def write_status(run, ago=0.0, idle=0.0, workers=2, **fields):
    now = time.time() - ago
    fields = {"activity": "updating", "servers": {"http://127.0.0.1:8000": "ready"}} | fields
    queue = QueueStatus(workers=workers, queued=3, running=workers)
    RunStatus(updates=60, beat=now, progressed=now - idle, queue=queue, **fields).write(run.status)


def create_stage_summary(report, update=60, **fields):
    return StageSummary(
        **{"kind": "nft", "clip_seconds": 5, "updates": 60, "seconds": 700, "update": update} | fields,
        valid=not report.faults,
        gain=report.gain,
        comparison=report,
    )


def finish_run(run, report, **fields):
    RunSummary.from_stages([create_stage_summary(report, **fields)]).write(run.summary)


def store_samples(run, scorer, prompts):
    """In each pair the base loses a subject, and the trained video is steady."""
    scores = {}
    for directory, create_shapes in (
        (run.base_samples, create_vanishing_shapes),
        (run.best_samples, create_steady_shapes),
    ):
        write_video(directory / "0000.mp4", render_video(create_shapes, fps=4).frames, 4, lossless=True)
        scores[directory.name] = scorer.score(directory / "0000.mp4").model_dump(
            exclude={"video", "appearance"}
        )
    rows = [{"video": "0000.mp4", "prompt": prompt, "seed": 0} | scores for prompt in prompts]
    run.sample_scores.write_text("".join(json.dumps(row) + "\n" for row in rows))


def store_rollout_preview(run, scorer, update, prompt):
    """The best rollout is steady, and the worst loses a subject."""
    with tempfile.TemporaryDirectory() as directory:
        paths = Path(directory, "best.mp4"), Path(directory, "worst.mp4")
        for path, create_shapes in zip(paths, (create_steady_shapes, create_vanishing_shapes), strict=True):
            write_video(path, render_video(create_shapes, fps=4).frames, 4, lossless=True)
        best, worst = (scorer.score(path, paths=True) for path in paths)
        save_rollout_preview(
            run, RolloutPreview(update=update, prompt=prompt, best=best, worst=worst), *paths
        )
