"""Train the demo, export its adapter, and compare videos with and without it.

python examples/train_and_compare.py OUTPUT_DIRECTORY [key=value ...]
"""

import logging
import sys
from pathlib import Path

import dynsc

logging.basicConfig(format="%(message)s")
for package in ("dynsc", "dynsc_trainer"):
    logging.getLogger(package).setLevel(logging.INFO)

directory, overrides = Path(sys.argv[1]), sys.argv[2:]
run_directory = directory / "run"
training = dynsc.run_training("demo", run_directory, overrides)

# A run has a result only if its gain on held-out prompts is valid. Otherwise, name a checkpoint.
checkpoint = None if training.adapter_path else "last"
adapter = dynsc.export_adapter(run_directory, directory / "adapter.safetensors", checkpoint=checkpoint)

# Both calls use the same prompts and seeds, so the videos are paired.
base = dynsc.generate_videos(run_directory, directory / "base", base=True, limit=8)
trained = dynsc.generate_videos(run_directory, directory / "trained", base=True, limit=8, loras=adapter.path)

result = dynsc.compare_videos(base.video_directory, trained.video_directory, preset="shapes")
print(result.comparison.describe_verdict())
