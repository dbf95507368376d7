import pytest
import torch
from PIL import Image

from dynsc import DynscError, generate_videos
from dynsc.generators.chunks import select_chunk
from dynsc.video.sources import open_video
from dynsc_rollout_workers import worker
from dynsc_trainer.nft import trainer
from dynsc_trainer.nft.advantages import select_trained_chunks
from dynsc_trainer.planning import validate_recipe
from tests.support.pipelines import SHAPE, create_first_frame, get_tiny_model_directory
from tests.support.runs import load_short_demo, read_log_rows
from tests.support.scores import create_score

SPLITS = ("train", "select", "report")


def test_chunks_with_the_largest_local_advantages_are_trained():
    advantages = torch.zeros(2, 1, 8, 3, 3)
    advantages[:, 0, 5, 1, 1], advantages[:, 0, 0, 1, 1] = torch.tensor([2.0, -2]), torch.tensor([1.0, -1])
    chunks = select_trained_chunks(advantages, chunk_count=4, trained_count=2, seed=0)
    assert list(chunks) == [0, 2]
    assert torch.equal(chunks[2], advantages[:, :, 4:6])


def test_chunks_are_drawn_at_random_without_local_advantages():
    advantages = torch.tensor([1.0, -1])
    draws = [select_trained_chunks(advantages, 4, 1, seed) for seed in range(20)]
    assert {index for chunks in draws for index in chunks} == {0, 1, 2, 3}
    assert all(each is advantages for chunks in draws for each in chunks.values())


def test_text_to_video_model_refuses_chunks():
    with pytest.raises(DynscError, match="chunk_seconds needs an image-to-video model"):
        validate_recipe(load_short_demo("stages.0={clip_seconds: 10, chunk_seconds: 5}"))


def test_chunked_stage_trains_each_chunk_on_its_own_history(train_in_process, tmp_path, monkeypatch):
    for seed, split in enumerate(SPLITS):
        Image.fromarray(create_first_frame(seed).numpy()).save(tmp_path / f"{split}.png")
        (tmp_path / f"{split}.csv").write_text(f"prompt,image\na cat,{split}.png\n")
    recipe = load_short_demo(
        "updates=1",
        f"model.path={get_tiny_model_directory('sana-i2v')}",
        f"video={{height: {SHAPE.height}, width: {SHAPE.width}, fps: {SHAPE.frames - 1}}}",
        "stages.0={clip_seconds: 2, chunk_seconds: 1, groups: 1, objective: {chunks: 2}}",
        "stages.0={steering: {baseline_videos: 2}, evaluation: {select_videos: 2, report_videos: 2}}",
        *(f"stages.0.prompts.{split}={tmp_path / split}.csv" for split in SPLITS),
    )
    sampled, groups = [], []
    sample, accumulate = worker.sample_chunked_videos, trainer.accumulate_gradients

    def record_samples(*arguments, **options):
        sampled.append(sample(*arguments, **options))
        return sampled[-1]

    def record_groups(generator, policies, update_groups, *rest):
        groups.extend(update_groups)
        return accumulate(generator, policies, update_groups, *rest)

    def replace_scores(scores):
        return [
            create_score(1 + index, index, each.preset).model_copy(update={"paths": {}})
            for index, each in enumerate(scores)
        ]

    monkeypatch.setattr(worker, "sample_chunked_videos", record_samples)
    monkeypatch.setattr(trainer, "accumulate_gradients", record_groups)
    run, _ = train_in_process("run", recipe, alter_scores=replace_scores)

    [rollouts] = [tensors for tensors, _ in sampled if len(tensors) == 3]
    assert [len(group.conditioning["first_frame"]) for group in groups] == [1, 3]
    for member, tensors in enumerate(rollouts):
        x0, history = select_chunk(tensors, 1)
        assert torch.equal(groups[1].latents[member], x0)
        for conditioning in (groups[1].conditioning, groups[1].negative_conditioning):
            assert torch.equal(conditioning["first_frame"][member], history["first_frame"][0])
    assert read_log_rows(run)[0]["grad_norm"] > 0

    result = generate_videos(run.root, tmp_path / "videos", checkpoint="last", seconds=3, device="cpu")
    assert len(list(open_video(result.videos[0].path))) == 3 * (SHAPE.frames - 1) + 1
