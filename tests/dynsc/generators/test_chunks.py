import numpy as np
import pytest
import torch

from dynsc import DynscError
from dynsc.config.model import SamplerConfig
from dynsc.config.stage import split_into_chunks
from dynsc.generators.chunks import sample_chunked_videos, select_chunk
from dynsc.generators.sampling import sample_videos
from dynsc.utils.hashing import derive_seed
from tests.support.pipelines import SHAPE, encode_conditioning, load_tiny_generator

SAMPLER = SamplerConfig(steps=2, guidance=2)


@pytest.mark.parametrize("name", ["wan-i2v", "sana-i2v"])
def test_each_chunk_is_the_image_to_video_sample_of_the_previous_last_frame(name):
    generator = load_tiny_generator(name)
    conditioning, _ = encode_conditioning(generator)
    [negative] = generator.encode_prompts([generator.spec.negative_prompt])
    policy, step = generator.transformer, SHAPE.frames - 1
    tensors, videos = sample_chunked_videos(
        generator, policy, [conditioning] * 2, negative, [3, 4], SHAPE, SAMPLER, chunk_count=3
    )
    assert len(videos[1].frames) == 3 * step + 1

    _, [_, first] = sample_videos(generator, policy, [conditioning] * 2, negative, [3, 4], SHAPE, SAMPLER)
    np.testing.assert_array_equal(videos[1].frames[: SHAPE.frames], first.frames)

    [image] = generator.encode_images([torch.from_numpy(videos[1].frames[2 * step])], SHAPE)
    seed = derive_seed(4, "chunk", 2)
    [expected], [last] = sample_videos(
        generator, policy, [conditioning | image], negative, [seed], SHAPE, SAMPLER
    )
    x0, history = select_chunk(tensors[1], 2)
    torch.testing.assert_close(history, image)
    torch.testing.assert_close(x0, expected, atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(videos[1].frames[2 * step + 1 :].astype(int), last.frames[1:], atol=1)
    assert select_chunk(tensors[1], 0)[1] == {}


def test_clip_must_be_a_whole_number_of_chunks():
    clip = SHAPE.model_copy(update={"frames": 481, "fps": 16})
    assert split_into_chunks(clip, 5) == (clip.model_copy(update={"frames": 81}), 6)
    assert split_into_chunks(clip, None) == split_into_chunks(clip, 60) == (clip, 1)
    with pytest.raises(DynscError, match="28 or 35 s"):
        split_into_chunks(clip, 7)
