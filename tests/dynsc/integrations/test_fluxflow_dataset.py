import pickle
from collections import namedtuple

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from dynsc import DynscError, FluxFlowDataset


def create_clip(frame_count):
    """(C, T, H, W), in which each pixel holds its frame's index."""
    return torch.arange(float(frame_count)).view(1, -1, 1, 1).expand(3, -1, 4, 5).clone()


def get_order(clip):
    assert (clip == clip[:1, :, :1, :1]).all()
    return clip[0, :, 0, 0].int().tolist()


def count_moved_frames(clip):
    order = get_order(clip)
    assert sorted(order) == list(range(len(order)))
    return sum(index != frame for index, frame in enumerate(order))


class Stream(IterableDataset):
    def __iter__(self):
        return (create_clip(16) for _ in range(4))


@pytest.mark.parametrize(("frame_count", "expected"), [(16, 2), (33, 4), (49, 8), (29, 4), (81, 8)])
def test_videocrafter_batches_get_the_papers_count(frame_count, expected):
    samples = [{"video": create_clip(frame_count), "caption": "a cat", "fps": 8.0}] * 2
    [batch] = DataLoader(FluxFlowDataset(samples), batch_size=2)
    assert batch["video"].shape == (2, 3, frame_count, 4, 5) and batch["caption"] == ["a cat"] * 2
    assert list(map(count_moved_frames, batch["video"])) == [expected] * 2
    assert count_moved_frames(samples[0]["video"]) == 0


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (1, 0, 2, 3), (1, 2, 3, 0)])
def test_time_axis_is_inferred_for_arrays_in_each_layout(axes):
    clip = FluxFlowDataset([create_clip(16).permute(axes).numpy()])[0]
    assert count_moved_frames(torch.from_numpy(clip).permute(torch.tensor(axes).argsort().tolist())) == 2


def test_sequences_keep_their_type_and_options_apply():
    sample = namedtuple("Sample", "caption clip")("a cat", create_clip(17))
    for each in (sample, tuple(sample), list(sample)):
        result = FluxFlowDataset([each], key=1, axis=1, ratio=1, block=4, keep_first=True)[0]
        assert type(result) is type(each) and result[0] == "a cat"
        assert count_moved_frames(result[1]) == 16 and get_order(result[1])[0] == 0
    assert count_moved_frames(FluxFlowDataset([create_clip(16)], count=0)[0]) == 0


def test_iterable_dataset_stays_iterable_after_pickling():
    dataset = pickle.loads(pickle.dumps(FluxFlowDataset(Stream())))
    [batch] = DataLoader(dataset, batch_size=4)
    assert list(map(count_moved_frames, batch)) == [2] * 4


def collect_orders(**loader_options):
    torch.manual_seed(0)
    loader = DataLoader(FluxFlowDataset([create_clip(49)] * 4), batch_size=None, **loader_options)
    return [tuple(get_order(clip)) for _ in range(2) for clip in loader]


def test_orders_differ_by_sample_and_epoch_and_follow_the_seed():
    orders = collect_orders()
    assert len(set(orders)) == 8 and collect_orders() == orders


@pytest.mark.slow
def test_orders_differ_between_workers():
    assert len(set(collect_orders(num_workers=2, persistent_workers=True))) == 8


@pytest.mark.parametrize(
    ("sample", "options", "cause"),
    [
        ({"latents": [torch.zeros(8, 9, 4, 5)]}, {}, r"no key 'video'; set key to one of \['latents'\]"),
        ({"latents": [torch.zeros(8, 9, 4, 5)]}, {"key": "latents"}, "not list"),
        (torch.zeros(8, 9, 4, 5), {}, "not latents"),
        (create_clip(3), {}, "set axis"),
        (create_clip(16), {"axis": 4}, "axis=4"),
        ((create_clip(16),), {"key": "video"}, "not an index"),
        (create_clip(16), {"block": 2}, "needs count or ratio"),
        (create_clip(16), {"count": 17}, "17 of the 16"),
    ],
)
def test_invalid_sample_or_option_names_its_cause(sample, options, cause):
    with pytest.raises(DynscError, match=cause):
        FluxFlowDataset([sample], **options)[0]
