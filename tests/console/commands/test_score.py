import csv
import json
import os
import sys
from pathlib import Path

import pytest
from PIL import Image

from benchmarks.servers import run_server
from dynsc.video.encode import write_video
from tests.support.drawing import create_vanishing_shapes, render_video
from tests.support.runs import snapshot_directory

CLIP = render_video(create_vanishing_shapes, seconds=4)
SHAPES = ("--preset", "shapes")


def save_clips(*names):
    for name in names:
        write_video(Path(name), CLIP.frames, 16, lossless=True)


def read_csv_rows(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_directories_globs_and_frames_are_scored_in_order(dynsc):
    save_clips("set/v10.mp4", "set/v2.mp4", "x[1].mp4", "x1.mp4")
    Path("frames").mkdir()
    for index, pixels in enumerate(CLIP.frames):
        Image.fromarray(pixels).save(f"frames/{index}.png")
    result = dynsc("score", "set", "x[1].mp4", "x?.mp4", "frames", "--fps", 16, "--json", *SHAPES)
    scores = [json.loads(line) for line in result.out.splitlines()]
    assert result.code == 0
    assert [score["video"] for score in scores] == [
        "set/v2.mp4",
        "set/v10.mp4",
        "x[1].mp4",
        "x1.mp4",
        "frames",
    ]
    assert len({score["reward"] for score in scores}) == 1
    refused = dynsc("score", "frames", *SHAPES)
    assert refused.code == 1 and "--fps" in refused.err


def test_csv_has_the_json_values_and_names_stay_text(dynsc):
    names = ["=1+1.mp4", "+a.mp4", "-a.mp4", "@a.mp4", "\t=a.mp4", 'a,"b"\né.mp4']
    save_clips(*names)
    result = dynsc("score", "--csv", "out/t.csv", "--json", *SHAPES, "--", *names, "gone.mp4")
    rows, first = read_csv_rows("out/t.csv"), json.loads(result.out.splitlines()[0])
    assert [row["video"] for row in rows] == [*(f"'{name}" for name in names[:-1]), names[-1], "gone.mp4"]
    assert {name: float(rows[0][name]) for name in first["metrics"]} == first["metrics"]
    assert (float(rows[0]["reward"]), rows[0]["events"]) == (first["reward"], "1")
    assert [rows[-1][name] for name in ("status", "reward", "events")] == ["failed", "", ""]
    assert result.code == 1 and "no such file" in rows[-1]["error"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_name_that_is_not_utf8_reaches_every_output(dynsc):
    save_clips("a.mp4")
    Path("a.mp4").rename(os.fsdecode(b"caf\xe9.mp4"))
    result = dynsc("score", ".", "--csv", "t.csv", "--report", "r.html", *SHAPES)
    assert (result.code, result.err) == (0, "")
    for text in (result.out, read_csv_rows("t.csv")[0]["video"], Path("r.html").read_text()):
        assert r"caf\udce9.mp4" in text


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["*.mov"], "no videos match *.mov"),
        (["empty"], "no videos in empty"),
        (["a.mp4", "--csv", "a.mp4"], "name of a video"),
        (["--report", "a.mp4", "clip"], "name of a video"),
        (["a.mp4", "--csv", "link.csv"], "name of a video"),
        (["clip", "--report", "empty/../clip"], "one of the videos"),
        (["a.mp4", "--csv", "empty"], "not a plain file"),
        (["a.mp4", "--csv", "clip/t.csv"], "can't be written"),
        (["a.mp4", "--csv", "out", "--report", "out"], "both name"),
        (["a.mp4", "--csv", "old.csv", "--preset", "none"], "no preset"),
    ],
)
def test_invalid_argument_gives_one_error_line_and_changes_no_file(dynsc, arguments, cause):
    save_clips("a.mp4", "clip")
    Path("empty").mkdir()
    Path("old.csv").write_text("kept")
    Path("link.csv").symlink_to("a.mp4")
    before = snapshot_directory(Path())
    result = dynsc("score", *SHAPES, *arguments)
    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1)
    assert cause in result.err
    assert snapshot_directory(Path()) == before


@pytest.fixture
def video(tmp_path):
    path = tmp_path / "[bold]a\x1b[2J :cat:.mp4"
    write_video(path, render_video(create_vanishing_shapes).frames, 16, lossless=True)
    return path


def test_table_has_the_metrics_and_events_and_the_name_stays_text(dynsc, video):
    result = dynsc("score", video, "--preset", "shapes")
    assert (result.code, result.err) == (0, "")
    assert r"[bold]a\x1b[2J :cat:.mp4" in result.out
    rows = [line.split() for line in result.out.splitlines() if line.strip()]
    assert {"SR", "ER", "MAD", "ED", "MRD", "WFD"} <= {row[0] for row in rows}
    assert ["2.94", "disappearance", "shape", "2"] in rows


def test_bad_files_get_a_line_each_and_the_rest_are_scored(dynsc, video, tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "cut.mp4").write_bytes(video.read_bytes()[:2000])
    paths = [tmp_path / "gone.mp4", tmp_path / "empty.mp4", tmp_path / "cut.mp4", video]
    result = dynsc("score", *paths, "--preset", "shapes", "--json")
    scores = [json.loads(line) for line in result.out.splitlines()]
    assert result.code == 1
    assert [(score["video"], score["status"]) for score in scores] == [
        (str(path), "scored" if path == video else "failed") for path in paths
    ]
    for line, cause in zip(result.err.splitlines(), ["no such file", "empty", "truncated"], strict=True):
        assert cause in line


@pytest.mark.slow
def test_remote_and_local_scores_are_equal(dynsc, video):
    with run_server("serve", "--preset", "shapes") as (url, _):
        remote = dynsc("score", video, "--server", url, "--json")
        mismatch = dynsc("score", video, "--server", url, "--preset", "detr")
    assert remote.out == dynsc("score", video, "--preset", "shapes", "--json").out != ""
    assert mismatch.code == 1 and "not with detr" in mismatch.err
