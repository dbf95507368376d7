"""The gain of finished runs on the built-in generator, judged by an embedder that training never saw.

    python -m benchmarks.unseen RUN... [--embedder NAME] [--sides N ...] [--pairs N]

The crop size and the thresholds are set on faultless clips alone, before any run is read. Those clips pass
through the generator's codec, so their scores are the lowest that any adapter could reach.
"""

import argparse
from pathlib import Path

import torch

from dynsc import Scorer
from dynsc.config.model import ClipShape, ModelConfig
from dynsc.generators.families.registry import load_generator
from dynsc.metrics.gain import compare_scores
from dynsc.perception.presets import Preset, find_preset
from dynsc.results import METRICS
from dynsc.runs.directory import RunDirectory
from dynsc.validation.calibration import calibrate_preset
from dynsc.video.clip import Video
from dynsc_trainer.builtin.clips import ShapeClips

SHAPE = ClipShape(frames=21, height=64, width=64, fps=4)
CPU = torch.device("cpu")


def create_clean_clips(count: int, seed: int) -> list[Video]:
    generator = load_generator(ModelConfig(path="builtin:shapes"), CPU)
    clips, _ = ShapeClips(CPU).sample_clips(count, SHAPE, seed)
    return [Video(frames.numpy(), SHAPE.fps) for frames in generator.decode(generator.encode(clips))]


def calibrate_embedder(embedder: str, crop_side: int, clips: list[Video]) -> Preset:
    preset = (
        find_preset("shapes").apply_overrides(embedder=embedder).model_copy(update={"crop_side": crop_side})
    )
    scorer = Scorer(preset)
    return calibrate_preset(preset, [scorer.score_frames(clip, "faultless") for clip in clips])


def compute_separation(preset: Preset) -> float:
    """Return the event threshold over the typical WFD of a consistent subject."""
    return preset.abrupt / preset.reward.scales["wfd"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("runs", type=Path, nargs="+")
    parser.add_argument("--embedder", default="facebook/dinov2-small")
    parser.add_argument("--sides", type=int, nargs="+", default=[28, 56, 112], help="Crop sizes to try.")
    parser.add_argument("--pairs", type=int, help="The number of pairs to use from each run.")
    arguments = parser.parse_args()
    clips = create_clean_clips(48, seed=0)
    presets = [calibrate_embedder(arguments.embedder, crop_side, clips) for crop_side in arguments.sides]
    print(
        ", ".join(f"{each.crop_side} px: separation {compute_separation(each):.1f}" for each in presets),
        flush=True,
    )
    scorer = Scorer(max(presets, key=compute_separation))

    base, trained = [], []
    for run in map(RunDirectory, arguments.runs):
        sets = [
            [
                scorer.score(video, embeddings=True)
                for video in sorted(directory.glob("*.mp4"))[: arguments.pairs]
            ]
            for directory in (run.base_samples, run.best_samples)
        ]
        print(f"{run.root.name}: {compare_scores(*sets).describe_verdict()}", flush=True)
        base, trained = base + sets[0], trained + sets[1]
    pooled = compare_scores(base, trained)
    floor = [scorer.score(clip, embeddings=True) for clip in create_clean_clips(128, seed=1)]
    floors = compare_scores(floor, floor).means
    print(f"together: {pooled.describe_verdict()}")
    for name in METRICS:
        means, change = pooled.means[name], pooled.differences[name]
        assert change
        print(
            f"{name}: base {means.base:.4f}, trained {means.trained:.4f}, faultless {floors[name].base:.4f}; "
            f"paired change {change.low:+.4f} to {change.high:+.4f}"
        )


if __name__ == "__main__":
    main()
