import json

import pytest

from dynsc import DynscError
from dynsc.runs.directory import RunDirectory
from dynsc.runs.rollout_previews import get_preview_video, list_rollout_previews
from tests.support.runs import load_short_demo, load_tiny_demo
from tests.support.scores import EMPTY

SMALL = "stages.0.evaluation={select_videos: 2, report_videos: 2}", "stages.0.steering.baseline_videos=3"


def test_previews_are_saved_at_the_first_update_and_then_periodically(train_with_mock_worker):
    run = train_with_mock_worker("run", load_tiny_demo("updates=3", "stages.0.preview_every=3"))
    previews = list_rollout_previews(run)
    assert [preview.update for preview in previews] == [1, 3]
    assert all(preview.best.costs["sr"] < preview.worst.costs["sr"] for preview in previews)


def test_preview_videos_have_the_stored_scores(train_in_process, shapes):
    run, _ = train_in_process("run", load_short_demo("updates=1", *SMALL))
    [preview] = list_rollout_previews(run)
    for side in ("best", "worst"):
        score, stored = shapes.score(get_preview_video(run, 1, side), paths=True), getattr(preview, side)
        assert (score.reward, score.events) == (pytest.approx(stored.reward), stored.events)
        assert score.paths.keys() == stored.paths.keys() != set()


def test_baseline_without_subjects_leaves_its_videos(train_in_process, shapes, tmp_path):
    def remove_subjects(scores):
        return [EMPTY.model_copy(update={"preset": score.preset}) for score in scores]

    directory = RunDirectory(tmp_path / "run").no_subject_samples
    with pytest.raises(DynscError, match=f"have no subjects.*{directory}"):
        train_in_process("run", load_short_demo(*SMALL), alter_scores=remove_subjects)
    rows = [json.loads(line) for line in (directory / "videos.jsonl").read_text().splitlines()]
    assert len(rows) == 3 and all(row["prompt"] for row in rows)
    assert shapes.score(directory / rows[0]["video"]).status == "scored"
