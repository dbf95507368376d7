import pytest
import yaml

from dynsc.video.encode import write_video
from tests.support.drawing import create_moving_shape, create_vanishing_shapes, render_video
from tests.support.runs import SHORT, load_short_demo

TINY_OVERRIDES = [
    *SHORT,
    "updates=1",
    "stages.0.clip_seconds=2",
    "stages.0.lora={rank: 1, alpha: 2, targets: [proj_out]}",
    "stages.0.evaluation.sampler.steps=2",
]


@pytest.fixture
def tiny_overrides():
    return TINY_OVERRIDES


@pytest.fixture(scope="session")
def input_directory(tmp_path_factory):
    """The files that the manual's snippets may assume. A subject disappears in `clip.mp4` and `a.mp4`."""
    directory = tmp_path_factory.mktemp("inputs")
    faulty = render_video(create_vanishing_shapes, seconds=4, fps=8)
    clean = render_video(lambda seconds: [create_moving_shape(seconds)], seconds=4, fps=8)
    for name, video in (("clip", faulty), ("a", faulty), ("b", clean)):
        write_video(directory / f"{name}.mp4", video.frames, video.fps, lossless=True)
    recipe = load_short_demo(*TINY_OVERRIDES).model_dump(mode="json")
    (directory / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return directory
