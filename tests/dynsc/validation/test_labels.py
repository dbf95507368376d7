import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from dynsc import DynscError, Scorer
from dynsc.perception.presets import find_preset
from dynsc.validation import fitting
from dynsc.validation.labels import read_labels
from dynsc.video.encode import write_video
from dynsc_console.cli import app
from tests.support.drawing import (
    BLUE,
    create_moving_shape,
    create_steady_shapes,
    create_vanishing_shapes,
    render_video,
)
from tests.support.gradual import PRESET, blend_color, install_models

FAULT_HEADER = "file\tkind\tstart_seconds\tend_seconds\tx\ty\tsubject\n"


def write_labels(directory, clips, faults):
    for name, (_, scene) in clips.items():
        write_video(directory / name, render_video(scene, fps=4, size=(64, 64)).frames, 4, lossless=True)
    rows = "".join(f"{name}\t{grade}\t{name}\n" for name, (grade, _) in clips.items())
    (directory / "clips.tsv").write_text("file\tgrade\tscene\n" + rows)
    (directory / "faults.tsv").write_text(FAULT_HEADER + "".join(f"{row}\n" for row in faults))


def run_validation(labels_directory, output_directory, *options):
    arguments = ["validate", "--labels", labels_directory, "--out", output_directory, *options]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return result.output, json.loads((output_directory / "labels.json").read_text())


@pytest.fixture(scope="module")
def labels_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("labels")
    clips = {
        "found.mp4": ("2", create_vanishing_shapes),
        "<b>missed.mp4": ("3", create_steady_shapes),
        "camera.mp4": ("Camera", create_steady_shapes),
        "false.mp4": ("0", create_vanishing_shapes),
        "uncertain.mp4": ("1", create_vanishing_shapes),
    }
    faults = [
        "found.mp4\tvanish\t2.8\t3.1\t0.55\t0.7\tdisc",
        "found.mp4\tvanish\t2.8\t3.1\t0.95\t0.95\telsewhere",
        "found.mp4\tvanish\t0.5\t1\t0.3\t0.7\tearlier",
        "found.mp4\tdrift\t0\t5\t0.5\t0.5\tdisc",
        "found.mp4\tappear\t1\t2\t0.5\t0.5\tball",
        "<b>missed.mp4\tmorph\t1\t2\t0.4\t0.5\tdisc",
    ]
    write_labels(directory, clips, faults)
    return directory


def test_measures_follow_their_definitions_and_a_second_run_uses_the_cache(
    labels_directory, tmp_path, monkeypatch
):
    options = ["--preset", "shapes", "--perturbed", 1]
    _, stored = run_validation(labels_directory, tmp_path, *options)
    measures = {name: (each["value"], each["count"]) for name, each in stored["measures"].items() if each}
    assert measures["recall"] == (0.25, 4)
    assert measures["false_event_rate"] == (pytest.approx(1 / 3), 3)
    assert (measures["auc_camera"], measures["auc_clean"]) == ((0.75, 3), (0.25, 3))
    [perturbed] = [clip for clip in stored["clips"] if clip["perturbed_rewards"]]
    rewards = [clip["reward"] for clip in stored["clips"]]
    change = np.mean([abs(each - perturbed["reward"]) for each in perturbed["perturbed_rewards"].values()])
    assert measures["instability"] == (pytest.approx(change / np.ptp(rewards)), 1)
    assert rewards[0] == Scorer("shapes").score(labels_directory / "found.mp4").reward
    page = (tmp_path / "labels.html").read_text()
    assert "Missed faults (3)" in page and "False events (1)" in page and "<b>missed" not in page

    monkeypatch.delattr(Scorer, "track_subjects")
    assert run_validation(labels_directory, tmp_path, *options)[1] == stored
    (tmp_path / "labels.json").write_text('{"mine": 1}')
    with pytest.raises(DynscError, match=r"labels\.json"):
        run_validation(labels_directory, tmp_path, *options)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ("found.mp4\tmelt\t1\t2\t0.5\t0.5\t", "line 2: kind must be one of"),
        ("found.mp4\tmorph\t2\t1\t0.5\t0.5\t", "end_seconds must be a number from 2"),
        ("found.mp4\tmorph\t1\t2\t320\t0.5\t", "x must be a number from 0 to 1, not '320'"),
        ("other.mp4\tmorph\t1\t2\t0.5\t0.5\t", "is not in clips.tsv"),
        ("camera.mp4\tmorph\t1\t2\t0.5\t0.5\t", "its grade must be 1, 2 or 3"),
    ],
)
def test_invalid_label_is_named(labels_directory, tmp_path, row, cause):
    shutil.copytree(labels_directory, tmp_path, dirs_exist_ok=True)
    (tmp_path / "faults.tsv").write_text(FAULT_HEADER + row)
    with pytest.raises(DynscError, match=cause):
        read_labels(tmp_path)


@pytest.mark.slow
def test_fit_is_cross_validated_by_scene_and_its_preset_finds_a_new_fault(tmp_path, monkeypatch):
    def build_scene(index, start):
        return lambda t: [
            create_moving_shape(t, y=0.2 + index / 100, color=BLUE),
            create_moving_shape(t, y=0.7, radius=0.1 + index / 200, color=blend_color(t, start)),
        ]

    install_models(monkeypatch)
    clips = {
        f"{index}.mp4": ("2" if index < 5 else "0", build_scene(index, 2 if index < 5 else 9))
        for index in range(12)
    }
    write_labels(tmp_path, clips, [f"{index}.mp4\tmorph\t2\t3\t0.5\t0.7\tdisc" for index in range(5)])
    (tmp_path / "start.json").write_text(PRESET.model_copy(update={"event_model": None}).model_dump_json())
    fitted_scenes, fit_preset = [], fitting.fit_preset

    def record_fit(preset, training_clips):
        fitted_scenes.append({clip.scene for clip, _ in training_clips})
        return fit_preset(preset, training_clips)

    monkeypatch.setattr("dynsc.validation.label_evaluation.fit_preset", record_fit)
    _, stored = run_validation(
        tmp_path, tmp_path / "out", "--preset", tmp_path / "start.json", "--fit", "--perturbed", 0
    )
    assert stored["cross_validated"] and stored["measures"]["recall"]["value"] == 1
    assert stored["measures"]["auc_clean"]["value"] == 1
    assert sorted(name for scenes in fitted_scenes for name in clips.keys() - scenes) == sorted(clips)

    preset_path = tmp_path / "out" / "preset.json"
    score = Scorer(find_preset(str(preset_path))).score(render_video(build_scene(3, 1), fps=4, size=(64, 64)))
    assert any(event.start <= 1.5 <= event.end for event in score.events)
    output, _ = run_validation(tmp_path, tmp_path / "out", "--preset", preset_path, "--perturbed", 0)
    assert "fitted on the scenes of 12" in output
