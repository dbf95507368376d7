import pytest

from dynsc.runs import rollout_previews
from dynsc.runs.layout import StageDirectory
from dynsc.runs.rollout_previews import RolloutPreview, list_rollout_previews, save_rollout_preview
from tests.support.scores import create_score


@pytest.fixture
def save_previews(tmp_path):
    stage, video = StageDirectory(tmp_path / "stage"), tmp_path / "video.mp4"
    video.write_bytes(bytes(100_000))

    def save_previews(*updates):
        for update in updates:
            preview = RolloutPreview(update=update, prompt="a", best=create_score(), worst=create_score())
            save_rollout_preview(stage, preview, video, video)
        return [preview.update for preview in list_rollout_previews(stage)]

    return save_previews


def test_eviction_keeps_the_size_bound_and_the_first_and_latest_preview(save_previews, monkeypatch):
    monkeypatch.setattr(rollout_previews, "MAX_PREVIEW_BYTES", 700_000)
    assert save_previews(1, 5, 10, 15, 20, 25) == [1, 10, 25]
    monkeypatch.setattr(rollout_previews, "MAX_PREVIEW_BYTES", 1)
    assert save_previews(30) == [1, 30]


def test_resumed_update_replaces_later_previews(save_previews):
    assert save_previews(1, 5, 10, 5) == [1, 5]
