from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dynsc import DynscError, shuffle_frames
from dynsc.video.fluxflow import FluxFlow

seeds = st.integers(0, 2**63 - 1)


@given(st.data(), st.integers(1, 5), st.integers(2, 20), st.booleans(), seeds)
def test_exactly_the_chosen_blocks_move_and_stay_whole(data, block, blocks, keep_first, seed):
    count, remainder = data.draw(st.integers(2, blocks)), data.draw(st.integers(0, block - 1))
    clip = np.arange(keep_first + blocks * block + remainder)
    shuffled = shuffle_frames(clip, count=count, block=block, keep_first=keep_first, seed=seed)
    assert sorted(shuffled) == clip.tolist()
    block_range = slice(keep_first, keep_first + blocks * block)
    shifts = (shuffled - clip)[block_range].reshape(blocks, block)
    assert (shifts == shifts[:, :1]).all() and (shifts % block == 0).all()
    assert np.count_nonzero(shifts) == np.count_nonzero(shuffled - clip) == count * block


@given(st.integers(2, 100), st.integers(1, 3), seeds)
def test_ratio_is_its_count_rounded_down(percent, block, seed):
    clip = np.arange(100 * block)
    expected = shuffle_frames(clip, count=percent, block=block, seed=seed)
    for ratio in (percent / 100, min(percent + 0.9, 100) / 100):
        assert (shuffle_frames(clip, ratio=ratio, block=block, seed=seed) == expected).all()


@given(st.integers(-4, 3), seeds)
def test_arrays_and_tensors_agree_on_any_axis_and_are_not_modified(axis, seed):
    clip = np.arange(4 * 5 * 6 * 7).reshape(4, 5, 6, 7)
    before = clip.copy()
    expected = clip.take(shuffle_frames(np.arange(clip.shape[axis]), count=3, seed=seed), axis)
    assert (shuffle_frames(clip, count=3, seed=seed, axis=axis) == expected).all()
    tensor = shuffle_frames(torch.from_numpy(clip), count=3, seed=seed, axis=axis)
    assert torch.equal(tensor, torch.from_numpy(expected)) and (clip == before).all()


def test_every_shuffle_is_equally_likely():
    """Five choices of four frames, each with nine ways in which all four move."""
    counts = Counter(
        map(tuple, FluxFlow(count=4).sample_frame_orders(45_000, 5, seed=0, keep_first=False).tolist())
    )
    assert len(counts) == 45 and min(counts.values()) > 880 and max(counts.values()) < 1120


def test_defaults_are_the_identity_and_a_random_seed():
    clip = np.arange(81)
    assert (shuffle_frames(clip) == clip).all()
    assert (shuffle_frames(clip, count=40) != shuffle_frames(clip, count=40)).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 1}, "1 of the 9 frames"),
        ({"count": 9, "keep_first": True}, "9 of the 8 frames"),
        ({"ratio": 0.2}, "at least 2"),
        ({"count": 3, "block": 4}, "3 of the 2 blocks of 4 frames"),
        ({"count": 2, "ratio": 0.5}, "not both"),
        ({"ratio": 25}, "ratio: Input should be less than or equal to 1"),
        ({"count": 0.25}, "count: Input should be a valid integer"),
        ({"count": 2, "axis": 1}, "no axis 1"),
    ],
)
def test_invalid_shuffle_options_are_rejected(options, message):
    with pytest.raises(DynscError, match=message):
        shuffle_frames(np.arange(9), **options)
