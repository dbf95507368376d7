import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynsc.config.sft import SftStage
from dynsc.config.stage import VideoSize
from dynsc_trainer.distributed import SINGLE_PROCESS, RankGroup
from dynsc_trainer.sft import batch_sampler
from dynsc_trainer.sft.batch_sampler import BatchSampler, ClipPool

VIDEO = VideoSize(height=64, width=64, fps=4)


def create_sampler(clips, seed=0, keep_first=False, video=VIDEO, **overrides):
    stage = SftStage(kind="sft", data="builtin:shapes", **overrides)
    sizes = {ClipPool(video.get_clip_shape(seconds)): clips for seconds in stage.lengths} | {
        ClipPool(video.get_clip_shape(5), True): 3
    }
    return BatchSampler(stage, video, seed, sizes, keep_first)


@given(st.integers(1, 20), st.integers(1, 30), st.lists(st.sampled_from([5, 10, 30]), max_size=3))
def test_each_epoch_of_each_length_visits_every_clip_once(clips, batch_size, also_seconds):
    sampler, visits_by_length = create_sampler(clips, batch_size=batch_size, also_seconds=also_seconds), {}
    for update in range(1, 50):
        visits = visits_by_length.setdefault(sampler.get_clip_seconds(update), [])
        visits += sampler.sample_training_batch(update).clip_indices.tolist()
        assert sampler.count_epochs(update) == len(visits) / clips
    for visits in visits_by_length.values():
        for epoch in range(len(visits) // clips):
            assert sorted(visits[epoch * clips : (epoch + 1) * clips]) == list(range(clips))


def test_clip_and_frame_orders_differ_by_epoch_and_seed():
    def sample_epoch(number, seed):
        batch = create_sampler(
            50, seed, keep_first=True, batch_size=50, fluxflow={"count": 4}
        ).sample_training_batch(number)
        assert (batch.frame_orders[:, 0] == 0).all() and (
            (batch.frame_orders != np.arange(21)).sum(1) == 4
        ).all()
        return batch.clip_indices, batch.frame_orders[batch.clip_indices.argsort()]

    clips, orders = sample_epoch(1, seed=0)
    for other_clips, other_orders in (sample_epoch(2, seed=0), sample_epoch(1, seed=1)):
        assert (clips != other_clips).any() and (orders != other_orders).any(1).all()


def test_validation_batch_is_captioned_unshuffled_and_evenly_spaced():
    batch = create_sampler(
        9, fluxflow={"count": 4}, caption_dropout=1, validation_samples=5
    ).sample_validation_batch()
    assert batch.frame_orders is None and not batch.is_caption_dropped.any() and batch.pool.is_validation
    assert batch.timestep_indices.tolist() == [100, 300, 500, 700, 900] and sorted(
        np.bincount(batch.clip_indices)
    ) == [
        1,
        2,
        2,
    ]


@given(st.integers(1, 12), st.integers(1, 5), st.integers(1, 5), st.sampled_from([1, 12, 1000]))
def test_ranks_and_micro_batches_partition_the_same_batch(batch_size, micro_batch, ranks, chunk_values):
    sampler = create_sampler(
        7, batch_size=batch_size, micro_batch=micro_batch, fluxflow={"count": 2}, caption_dropout=0.5
    )
    whole = sampler.sample_training_batch(3)
    parts = [
        part for rank in range(ranks) for part in sampler.split_micro_batches(whole, RankGroup(rank, ranks))
    ]
    assert all(0 < len(part.clip_indices) <= micro_batch for part in parts)
    for name in ("clip_indices", "frame_orders", "is_caption_dropped", "timestep_indices"):
        assert (np.concatenate([getattr(part, name) for part in parts]) == getattr(whole, name)).all()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch_sampler, "NOISE_CHUNK_VALUES", chunk_values)
        noise = whole.sample_noise(torch.empty(batch_size, 4))
        assert torch.equal(
            torch.cat([part.sample_noise(torch.empty(len(part.clip_indices), 4)) for part in parts]), noise
        )
    assert len(noise.unique(dim=0)) == batch_size


def test_default_micro_batch_size_follows_the_clip_size():
    small = create_sampler(999, batch_size=512, also_seconds=[10, 30])
    assert [
        len(small.split_micro_batches(small.sample_training_batch(update), SINGLE_PROCESS))
        for update in (1, 2, 3)
    ] == [
        1,
        1,
        1,
    ]
    large = create_sampler(999, video=VideoSize(height=480, width=832, fps=16), batch_size=8)
    assert len(large.split_micro_batches(large.sample_training_batch(1), SINGLE_PROCESS)) == 8
