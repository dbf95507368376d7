from pathlib import Path

import pytest

from dynsc.errors import DynscError
from dynsc.video.encode import write_video
from dynsc_console.formatting.output_files import open_output
from tests.support.drawing import create_moving_shape, render_video
from tests.support.runs import snapshot_directory

SCORE = ("score", "clip.mp4", "--preset", "shapes")


@pytest.fixture(autouse=True)
def clip(dynsc):
    write_video(
        Path("clip.mp4"), render_video(lambda t: [create_moving_shape(t)], 1.5).frames, 16, lossless=True
    )


@pytest.mark.parametrize("option", ["--csv", "--report"])
@pytest.mark.parametrize(
    "content",
    [
        b"video,caption\na.mp4,a cat\n",
        b'"video","status"\r\n',
        b"<!doctype html>\n<title>Notes</title>",
        b"\x80\0",
    ],
)
def test_foreign_file_is_not_replaced(dynsc, option, content):
    Path("existing").write_bytes(content)
    before = snapshot_directory(Path())
    result = dynsc(*SCORE, option, "existing")
    assert (result.code, result.out) == (1, "") and "not an earlier output" in result.err
    assert snapshot_directory(Path()) == before


def test_only_an_empty_file_or_an_output_of_the_same_kind_is_replaced(dynsc):
    outputs = ("--csv", "scores.csv", "--report", "report.html")
    Path("scores.csv").touch()
    assert dynsc(*SCORE, *outputs).code == 0
    assert dynsc(*SCORE, "clip.mp4", *outputs).code == 0
    assert Path("scores.csv").read_text().count("clip.mp4") == 2
    assert "2 videos" in Path("report.html").read_text()
    assert dynsc(*SCORE, "--csv", "report.html").code == dynsc(*SCORE, "--report", "scores.csv").code == 1


def test_file_that_appears_during_scoring_is_not_replaced():
    with pytest.raises(DynscError, match="not an earlier output"), open_output(Path("a.csv"), "--csv", []):
        Path("a.csv").write_text("video,caption")
    assert Path("a.csv").read_text() == "video,caption"
