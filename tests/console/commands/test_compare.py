import json
from pathlib import Path

import pytest

from dynsc.api.comparison import pair_by_name
from dynsc.video.encode import write_video
from tests.support.drawing import BLUE, GREEN, RED, create_moving_shape, render_video

SHAPES = ("--preset", "shapes")


@pytest.fixture
def video_directories(dynsc):
    """In `a` each subject turns into a triangle, and in `b` it stays itself."""
    for index, color in enumerate((RED, GREEN, BLUE)):
        for side, final_corners in (("a", 3), ("b", 64)):
            clip = render_video(
                lambda t, c=color, n=final_corners: [
                    create_moving_shape(t, color=c, corners=n if t > 1.5 else 64)
                ],
                3,
            )
            write_video(Path(side, f"{index}.mp4"), clip.frames, 16, lossless=True)


def test_table_has_each_difference_and_the_gain(dynsc, video_directories):
    result = dynsc("compare", "a", "b", *SHAPES)
    rows = {line.split()[0]: line.split()[1:] for line in result.out.splitlines() if line.strip()}
    assert (result.code, result.err) == (0, "")
    assert rows["SR"] == ["1.0000", "0.0000", "-1.0000", "-1.0000", "to", "-1.0000", "3", "better"]
    assert {rows[name][-1] for name in ("ER", "MAD", "ED", "MRD", "WFD", "reward")} == {"better"}
    assert "motion" in rows and "No valid gain: size changed" in result.out


@pytest.mark.slow
def test_json_agrees_with_score_and_with_a_server(dynsc, video_directories, shapes, server):
    result = json.loads(dynsc("compare", "a", "b", "--json", *SHAPES).out)
    changes = [shapes.score(f"b/{i}.mp4").reward - shapes.score(f"a/{i}.mp4").reward for i in range(3)]
    assert result["differences"]["reward"]["mean"] == pytest.approx(sum(changes) / 3)
    assert result["guards"]["diversity"] > 0 and result["gain"]["mean"] > 0.9 and not result["valid"]
    assert json.loads(dynsc("compare", "a", "b", "--json", "--server", server).out) == result


def test_unmatched_and_failed_videos_are_reported(dynsc, video_directories):
    Path("a/0.mp4").rename("a/extra.mp4")
    Path("b/1.mp4").write_text("junk")
    result = dynsc("compare", "a", "b", "--json", *SHAPES)
    output = json.loads(result.out)
    assert (output["only_a"], output["only_b"], list(output["failed"])) == (
        ["extra.mp4"],
        ["0.mp4"],
        ["b/1.mp4"],
    )
    assert (result.code, output["videos"]) == (1, 1)
    assert "only in a, so left out: extra.mp4" in result.err and "error: b/1.mp4" in result.err


@pytest.mark.parametrize(("other", "cause"), [("c", "no video in a has the name"), ("gone", "gone is not a")])
def test_nothing_to_pair_is_an_error(dynsc, video_directories, other, cause):
    Path("c").mkdir()
    Path("c/other.mp4").touch()
    result = dynsc("compare", "a", other, *SHAPES)
    assert (result.code, result.err.count("\n")) == (1, 1) and cause in result.err


def test_extensions_count_only_where_they_distinguish_videos(tmp_path):
    for name in (
        "a/x.mp4",
        "b/x.webm",
        "a/y.gif",
        "a/y.mp4",
        "b/y.mp4",
        "a/s/x.mp4",
        "b/s/x/1.png",
        "b/s/x/2.png",
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    pairs, only_a, only_b = pair_by_name(tmp_path / "a", tmp_path / "b")
    assert [(a.path.name, b.path.name) for a, b in pairs] == [
        ("x.mp4", "x"),
        ("x.mp4", "x.webm"),
        ("y.mp4", "y.mp4"),
    ]
    assert (only_a, only_b) == (["y.gif"], [])


@pytest.mark.parametrize(
    ("seconds", "fps", "mismatched_pairs"),
    [(1.5, 16, 1), (3, 8, 1), (3, 20, 0), (3, 24, 0), (3, 25, 0), (3, 30, 0)],
)
@pytest.mark.slow
def test_clips_of_another_duration_or_a_lower_frame_rate_are_not_comparable(
    dynsc, seconds, fps, mismatched_pairs
):
    for directory, duration, rate in (("a", 3, 16), ("b", seconds, fps)):
        clip = render_video(
            lambda t: [create_moving_shape(t, corners=3 if t > 2 else 64)], duration, fps=rate
        )
        write_video(Path(directory, "0.mp4"), clip.frames, rate, lossless=True)
    result = json.loads(dynsc("compare", "a", "b", "--json", *SHAPES).out)
    assert result["mismatched_pairs"] == mismatched_pairs
    if mismatched_pairs:
        table = dynsc("compare", "a", "b", *SHAPES).out
        assert "differ in duration or frame rate" in table and "better\n" not in table
