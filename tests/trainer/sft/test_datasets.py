from collections import Counter

import numpy as np
import pytest
import torch

from dynsc import DynscError
from dynsc.generators.protocol import select_conditioning
from dynsc_trainer.data.clips import FootageClip
from dynsc_trainer.sft.batch_sampler import BatchSampler
from dynsc_trainer.sft.datasets import open_dataset
from dynsc_trainer.sft.tensor_cache import TensorCache
from tests.support.footage import read_frame_numbers
from tests.support.pipelines import SHAPE
from tests.support.sft import create_sft_recipe, create_stage_context, run_sft


class LoadedDataset:
    """All of a recipe's batches, and the frames that went into the VAE for them."""

    def __init__(self, recipe, directory):
        context = create_stage_context(recipe, directory)
        self.generator, self.frames, encode = context.generator, [], context.generator.encode
        self.dataset = open_dataset(context, context.stage, lambda _: None)
        sampler = BatchSampler(
            context.stage, recipe.video, 0, self.dataset.sizes, context.generator.needs_image
        )
        self.batches = [sampler.sample_training_batch(update + 1) for update in range(recipe.updates)]
        self.dataset.encode_conditioning(self.batches)
        context.generator.encode = lambda frames: self.frames.extend(frames.numpy()) or encode(frames)
        self.loaded = [next(self.dataset.load_batches([batch])) for batch in self.batches]
        context.generator.encode = encode


@pytest.mark.slow
def test_clip_is_decoded_and_encoded_once_unless_fluxflow_changes_it(footage, tmp_path, monkeypatch):
    reads, read_frames = [], FootageClip.read_frames
    monkeypatch.setattr(
        FootageClip, "read_frames", lambda clip, shape: reads.append(clip) or read_frames(clip, shape)
    )
    plain = LoadedDataset(create_sft_recipe(footage, updates=2, batch_size=6), tmp_path / "plain")
    assert list(Counter(reads).values()) == [1] * 6 and len(plain.frames) == 6
    first, second = (
        x0[batch.clip_indices.argsort()] for batch, (x0, _) in zip(plain.batches, plain.loaded, strict=True)
    )
    assert torch.equal(first, second)

    shuffled = LoadedDataset(
        create_sft_recipe(footage, updates=2, batch_size=6, fluxflow={"count": 3}), tmp_path / "flux"
    )
    original_frames = dict(zip(plain.batches[0].clip_indices, plain.frames, strict=True))
    visits = [
        visit
        for batch in shuffled.batches
        for visit in zip(batch.clip_indices, batch.frame_orders, strict=True)
    ]
    for (clip, order), frames in zip(visits, shuffled.frames, strict=True):
        assert (frames == original_frames[clip][order]).all() and read_frame_numbers(
            frames
        ) != read_frame_numbers(original_frames[clip])


def test_single_epoch_stores_its_captions_and_no_latent(footage, tmp_path):
    LoadedDataset(create_sft_recipe(footage, updates=1, batch_size=6, caption_dropout=1), tmp_path)
    assert len([path for path in (tmp_path / "cache").rglob("*") if path.is_file()]) == 1


@pytest.mark.slow
def test_each_clip_comes_with_its_own_caption_and_first_frame(footage, tmp_path):
    recipe = create_sft_recipe(
        footage, "sana-i2v", 1, batch_size=12, caption_dropout=0.4, fluxflow={"ratio": 1}
    )
    dataset = LoadedDataset(recipe, tmp_path)
    [batch], [(x0, conditioning)] = dataset.batches, dataset.loaded
    assert 0 < batch.is_caption_dropped.sum() < 12
    torch.testing.assert_close(conditioning["first_frame"], x0[:, :, :1], rtol=1e-3, atol=1e-6)
    videos = [round((int(frames[0, -1, 0, 2]) - 40) / 9) for frames in dataset.frames]
    captions = np.where(
        batch.is_caption_dropped, "", [(footage / f"{i}.txt").read_text().strip() for i in videos]
    )
    for row, expected in enumerate(dataset.generator.encode_prompts(captions.tolist())):
        assert torch.equal(select_conditioning(conditioning, torch.tensor([row]))["text"], expected["text"])


@pytest.mark.slow
def test_fluxflow_shuffles_the_frames_of_synthetic_clips(tmp_path):
    def load_dataset(**overrides):
        return LoadedDataset(
            create_sft_recipe("builtin:shapes", "sana-i2v", 1, clips=4, **overrides), tmp_path
        )

    plain, shuffled = load_dataset(), load_dataset(fluxflow={"count": 4})
    [batch], [(x0, conditioning)] = shuffled.batches, shuffled.loaded
    frames = np.array(
        [clip[order.argsort()] for clip, order in zip(shuffled.frames, batch.frame_orders, strict=True)]
    )
    assert frames.shape[1] == SHAPE.frames and (frames != np.array(shuffled.frames)).any()
    torch.testing.assert_close(
        plain.generator.encode(torch.from_numpy(frames)), plain.loaded[0][0], rtol=1e-3, atol=1e-5
    )
    torch.testing.assert_close(conditioning["first_frame"], x0[:, :, :1], rtol=1e-3, atol=1e-5)
    assert torch.equal(conditioning["text"], plain.loaded[0][1]["text"])


def test_damaged_cache_file_is_rejected(tmp_path):
    cache = TensorCache(tmp_path)
    cache.save_tensors(("a", 1), {"x": torch.zeros(99)}, compress=False)
    [path] = tmp_path.glob("*/*")
    content = path.read_bytes()
    path.write_bytes(content[:-20] + b"\1" + content[-19:])
    with pytest.raises(DynscError, match="damaged; delete it and resume"):
        cache.load_tensors(("a", 1))


def test_invalid_later_stage_is_rejected_before_the_run_directory_is_created(footage, tmp_path):
    invalid_overrides = {"no data at": {"data": "nowhere"}, "9 of the 8 frames": {"fluxflow": {"count": 9}}}
    for message, overrides in invalid_overrides.items():
        with pytest.raises(DynscError, match=message):
            run_sft(
                create_sft_recipe(footage, "wan-i2v", then=[overrides | {"name": "late"}]), tmp_path / "run"
            )
    assert not (tmp_path / "run").exists()


def test_key_that_the_data_would_ignore_is_refused(footage):
    with pytest.raises(ValueError, match="clips applies only to builtin:shapes"):
        create_sft_recipe(footage, clips=5)
    with pytest.raises(ValueError, match="footage keys apply to video files"):
        create_sft_recipe("builtin:shapes", footage={"readers": 1})
