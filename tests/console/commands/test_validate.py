import json

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from dynsc import DynscError
from dynsc.perception.presets import find_preset
from dynsc.validation.synthetic import SyntheticVideo
from dynsc.video.encode import write_video
from dynsc_console.cli import app
from tests.support.drawing import BLUE, GREEN, RED, create_moving_shape, render_video
from tests.support.models import subsample_whole_frames


def run_validate(*arguments):
    return CliRunner().invoke(app, ["validate", *map(str, arguments)], catch_exceptions=False)


@pytest.mark.slow
def test_synthetic_experiment_separates_local_faults_from_global_ones(tmp_path, monkeypatch):
    subsample_whole_frames(monkeypatch)
    result = run_validate("--out", tmp_path, "--seeds", 1, "--whole-frame", "outline")
    stored = json.loads((tmp_path / "synthetic.json").read_text())
    rows = {(row["faults"], row["share"]): row["values"] for row in stored["rows"]}
    clean, local, slow = rows["none", 0], rows["local", 0.5], rows["global", 0.5]
    assert (result.exit_code, clean["sr"]) == (0, 0)
    assert stored["sr_r_squared"] >= 0.995 and local["sr"] == 0.5
    assert slow["mrd"] >= 2 * clean["mrd"] and slow["sr"] <= 0.02
    assert local["ed"] - clean["ed"] < (slow["ed"] - clean["ed"]) / 5
    assert np.asarray(Image.open(tmp_path / "synthetic.png")).std() > 10
    with pytest.raises(DynscError, match="exists"):
        run_validate("--out", tmp_path)


def test_faults_leave_the_other_objects_as_they_were():
    clean, faulty = (SyntheticVideo.from_seed(3, share, local=True, slow=False).objects for share in (0, 0.5))
    assert sum(before == after for before, after in zip(clean, faulty, strict=True)) == 10


@pytest.mark.slow
def test_footage_gives_recall_false_events_and_a_calibrated_preset(tmp_path):
    lanes = [(0.15, RED, 3), (0.38, GREEN, 4), (0.62, BLUE, 5), (0.85, (240, 220, 40), 64)]
    for name in "ab":
        video = render_video(
            lambda t: [create_moving_shape(t, y=y, color=c, corners=n, radius=0.09) for y, c, n in lanes],
            size=(480, 400),
            fps=8,
        )
        write_video(tmp_path / "clips" / f"{name}.mp4", video.frames, video.fps, lossless=True)
    result = run_validate(tmp_path / "clips", "--preset", "shapes", "--out", tmp_path, "--sites", 2)
    stored = json.loads((tmp_path / "footage.json").read_text())
    held_out = stored["rows"][-1]
    assert (result.exit_code, stored["calibrated_on"]) == (0, [str(tmp_path / "clips" / "a.mp4")])
    assert (held_out["tracks"], held_out["tracks_with_events"]) == (4, 0)
    assert [held_out["found"][kind] for kind in ("removal", "insertion", "swap")] == [2, 2, 2]
    preset = find_preset(str(tmp_path / "preset.json"))
    assert preset.calibrated and preset.fingerprint == stored["preset"] != find_preset("shapes").fingerprint
