"""Small directories of videos, as the models of an evaluation."""

from dynsc.video.encode import write_video
from tests.support.drawing import create_moving_shape, render_video

PROMPTS = [f"shape {index}" for index in range(6)]
MUTATION_SECONDS = 1.25


def write_shape_video(path, index, *, mutates=False, seconds=2.5, fps=4, side=64):
    """Write a moving circle. With `mutates`, it becomes a triangle at `MUTATION_SECONDS`."""

    def draw_scene(time):
        corners = 3 if mutates and time >= MUTATION_SECONDS else 64
        return [create_moving_shape(time, y=0.3 + 0.05 * index, radius=0.15, corners=corners)]

    write_video(path, render_video(draw_scene, seconds, fps, (side, side)).frames, fps, lossless=True)


def write_models(directory):
    """Write `faulty`, `steady` and `prompts.csv`, whose scenarios are `even` and `odd`."""
    for index, prompt in enumerate(PROMPTS):
        for model in ("faulty", "steady"):
            write_shape_video(directory / model / f"{prompt}-0.mp4", index, mutates=model == "faulty")
    rows = (f"{('even', 'odd')[index % 2]},{prompt}\n" for index, prompt in enumerate(PROMPTS))
    (directory / "prompts.csv").write_text("scenario,prompt\n" + "".join(rows))
