"""Score videos, and list them from the least to the most consistent.

python examples/score_videos.py detr videos/*.mp4
"""

import sys

import dynsc

preset, *paths = sys.argv[1:]
scores = dynsc.Scorer(preset).score_batch(paths)

for score in scores:
    if score.status == "failed":
        print(f"{score.video}: failed, {score.error}")
for score in sorted((each for each in scores if each.reward is not None), key=lambda each: each.reward):
    print(f"{score.video}: reward {score.reward:.3f}")
    for event in score.events:
        print(f"  {event.kind} of track {event.track} at {event.seconds:.2f} s")
