"""Train the demo with a reward term of your own. No separate reward server is needed.

python examples/custom_reward.py OUTPUT_DIRECTORY [key=value ...]
"""

import json
import sys
from collections.abc import Iterable

import numpy as np

import dynsc
from dynsc.video.clip import Frame


def compute_brightness(frames: Iterable[Frame], prompt: str | None) -> float:
    """Return the mean pixel value in [0, 1]. Each frame has `seconds`, and RGB uint8 `pixels` (H, W, 3)."""
    return float(np.mean([frame.pixels.mean() for frame in frames]) / 255)


if __name__ == "__main__":  # the scorer imports this file to load the function
    overrides = [
        f"scorer.functions.brightness={json.dumps(f'{__file__}:compute_brightness')}",
        "scorer.classes=[shape]",
        "stages.0.reward.terms={dynsc: 1, brightness: 2}",
    ]
    training = dynsc.run_training("demo", sys.argv[1], [*overrides, *sys.argv[2:]])
    print(training.summary.stages[-1].comparison.describe_verdict())
