import pytest
import torch

import dynsc_configs
from benchmarks.generator import measure_prompt_match
from dynsc.config.model import ClipShape
from dynsc.prompts import Prompt, read_prompts
from dynsc_trainer.builtin.__main__ import pack_pipeline
from dynsc_trainer.builtin.clips import ShapeClips
from dynsc_trainer.builtin.pipeline import create_untrained_pipeline
from dynsc_trainer.builtin.subjects import format_caption, list_training_combinations, split_combinations

SHIPPED = dynsc_configs.resolve_path("builtin:shapes", "models")


def test_held_out_prompts_are_combinations_that_no_training_saw():
    subject_sets = split_combinations()
    assert not {tuple(sorted(combination)) for combination in list_training_combinations()} & {
        *subject_sets["select"],
        *subject_sets["report"],
    }
    for name, combinations in subject_sets.items():
        assert read_prompts(f"builtin:shapes-{name}.txt") == [
            Prompt(format_caption(combination)) for combination in combinations
        ]


@pytest.mark.slow
def test_training_clips_have_entries_and_exits_but_no_events(shapes):
    frames, _ = ShapeClips(torch.device("cpu")).sample_clips(
        24, ClipShape(frames=41, height=64, width=64, fps=4), seed=0
    )
    scores = [shapes.score(clip.numpy(), 4) for clip in frames]
    tracks = [track for score in scores for track in score.tracks]
    assert [event for score in scores for event in score.events] == []
    assert sum(track.start > 0 and track.end < 10 for track in tracks) > len(scores) / 2


@pytest.mark.slow
def test_shipped_generator_shows_its_prompts_in_motion():
    result = measure_prompt_match(seconds=5, videos=64, guidance=2.0)
    assert result["all subjects shown"] >= 0.7
    assert result["motion"] > 0.08


@pytest.mark.slow
def test_shipped_weights_are_small_and_of_the_pipeline_that_the_code_builds(tmp_path, monkeypatch):
    monkeypatch.setattr("dynsc_trainer.builtin.pipeline.CODEC_BATCH", 1)  # bfloat16 is slow on most CPUs
    create_untrained_pipeline(torch.device("cpu"), codec_steps=2, codec_clips=4).save_pretrained(
        tmp_path / "blank"
    )
    pack_pipeline(tmp_path / "blank", tmp_path / "packed")

    def get_file_sizes(directory):
        return {path.parent.name: path.stat().st_size for path in directory.rglob("*.safetensors")}

    assert get_file_sizes(tmp_path / "packed") == get_file_sizes(SHIPPED)
    assert sum(get_file_sizes(SHIPPED).values()) < 10**7
