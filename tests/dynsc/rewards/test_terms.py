__lazy_modules__ = ["open_clip"]

import json
import math

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from scipy import ndimage

from dynsc import DynscError, RewardClient, Scorer, Video
from dynsc.rewards.weights import format_weights, parse_weights
from dynsc_reward_server.app import create_app
from dynsc_reward_server.http_server import serve_in_background
from tests.support.drawing import (
    create_moving_shape,
    create_steady_shapes,
    create_vanishing_shapes,
    render_video,
)

VIDEO = render_video(create_vanishing_shapes, seconds=4, size=(64, 64))
TEXTURE = ndimage.gaussian_filter(np.random.default_rng(0).normal(128, 250, (120, 400, 3)), (2, 2, 0)).clip(
    0, 255
)


def render_pan(offsets, fps=16):
    return Video(np.stack([TEXTURE[:, x : x + 160] for x in offsets]).astype(np.uint8), fps)


def test_parse_weights_accepts_loose_syntax_and_rejects_invalid_input():
    assert parse_weights(" DynSC , motion = 0.5,sharpness:-2,") == {
        "dynsc": 1,
        "motion": 0.5,
        "sharpness": -2,
    }
    assert parse_weights(format_weights({"a": np.float32(0.25), "b": 1e-9})) == {"a": 0.25, "b": 1e-9}
    for bad in ("", "a,a", "a=", "a=inf", "a=0,5", {"a,b": 1}):
        with pytest.raises(DynscError):
            parse_weights(bad)


def test_each_term_is_reported_apart_and_the_reward_is_their_weighted_sum(shapes, server):
    weights = {"dynsc": 1, "dynsc_local": 2, "dynsc_global": 0, "motion": 3, "sharpness": -1}
    score = shapes.score(VIDEO, terms=weights)
    assert score.rewards == {name: shapes.score(VIDEO, terms=name).reward for name in weights}
    assert score.reward == pytest.approx(sum(weights[name] * score.rewards[name] for name in weights))
    combined, local, global_reward, *_ = score.rewards.values()
    assert combined == pytest.approx((local + global_reward) / 2) and local < global_reward
    with RewardClient(server) as client:
        assert client.score([VIDEO], terms=weights) == [score]
        with pytest.raises(DynscError, match="no term 'prompt_match'; it needs a CLIP model"):
            client.score([VIDEO], prompts=["a"], terms="prompt_match")


@pytest.mark.parametrize("term", ["dynsc_local", "dynsc_global"])
def test_frozen_or_empty_video_has_a_lower_reward(shapes, term):
    moving, frozen, empty = (
        shapes.score(render_video(scene, 2), terms=term)
        for scene in (create_steady_shapes, lambda t: [create_moving_shape(0)], lambda t: [])
    )
    assert moving.reward > frozen.reward > empty.reward == -10 and empty.status == "no_subjects"


def test_detector_runs_only_for_the_terms_that_need_it(monkeypatch):
    scorer = Scorer("shapes")
    monkeypatch.setattr(scorer, "_detector", None)
    score = scorer.score(VIDEO, terms="motion,sharpness")
    assert (score.status, score.tracks, score.terms) == ("scored", [], {}) and score.reward > 0


@pytest.mark.parametrize(("step", "fps"), [(1, 4), (1, 16), (3, 16), (2, 30)])
def test_motion_is_the_speed_of_a_pan(shapes, step, fps):
    motion = shapes.score(render_pan(range(0, step * fps, step), fps), terms="motion").reward
    assert motion == pytest.approx(step * fps / math.hypot(120, 160), rel=0.15)


def test_flicker_noise_and_shaking_are_not_motion(shapes):
    random, still = np.random.default_rng(0), render_pan([0] * 17).frames
    static_videos = (
        still,
        still[:1],
        still * random.uniform(0.5, 1, (17, 1, 1, 1)),
        still + random.normal(0, 10, still.shape),
        random.uniform(0, 255, still.shape),
        render_pan([0, 0, 4, 4] * 4 + [0]).frames,
    )
    slow = shapes.score(render_pan(range(17)), terms="motion").reward
    for frames in static_videos:
        assert shapes.score(frames.clip(0, 255).astype(np.uint8), 16, terms="motion").reward < slow / 8


def test_blur_lowers_sharpness_and_noise_has_none(shapes):
    crisp = VIDEO.frames[:4]
    blurred, noise = ndimage.gaussian_filter(crisp, (0, 2, 2, 0)), np.random.default_rng(0).permuted(crisp)
    values = [shapes.score(frames, 16, terms="sharpness").reward for frames in (blurred, crisp, noise)]
    assert 2 * values[0] < values[1] < 1 and values[2] == 0


@pytest.mark.slow
def test_prompt_match_equals_open_clip_cosine_similarity(tmp_path):
    vision = {"image_size": 32, "layers": 1, "width": 64, "patch_size": 8}
    text = {"context_length": 8, "width": 8, "heads": 1, "layers": 1}
    (tmp_path / "pair.json").write_text(json.dumps({"embed_dim": 16, "vision_cfg": vision, "text_cfg": text}))
    open_clip.add_model_config(tmp_path / "pair.json")
    torch.manual_seed(0)
    model, _, prepare = open_clip.create_model_and_transforms("pair")
    torch.save(model.state_dict(), tmp_path / "pair.pt")
    video, prompts = (
        render_video(create_steady_shapes, 1, size=(48, 32)),
        ["a red disc", "一只猫 & a=b " * 99],
    )
    images = torch.stack([prepare(Image.fromarray(frame)) for frame in video.frames[::8]])
    with torch.no_grad():
        image_embeddings, text_embeddings, _ = model.eval()(images, open_clip.get_tokenizer("pair")(prompts))
    scorer = Scorer("shapes", "cpu", clip=f"pair/{tmp_path}/pair.pt")
    with serve_in_background(create_app(scorer)) as url, RewardClient(url) as client:
        scores = client.score([video] * 2, prompts=prompts, terms="prompt_match")
        with pytest.raises(DynscError, match="needs a prompt"):
            client.score([video], terms="prompt_match")
    assert [score.reward for score in scores] == pytest.approx(
        (image_embeddings @ text_embeddings.T).mean(0).tolist(), abs=0.005
    )
    assert abs(scores[0].reward - scores[1].reward) > 0.02


def test_custom_function_is_a_term_and_must_match_across_replicas(tmp_path):
    def create_scorer(formula):
        file = tmp_path / f"term{len(formula)}.py"
        file.write_text(f"def score(frames, prompt):\n    return {formula}\n")
        return Scorer("shapes", functions={"mine": f"{file}:score"})

    first, second = create_scorer("len(list(frames)) + len(prompt)"), create_scorer("0")
    assert first.score(VIDEO, prompt="abc", terms="mine=2").reward == 2 * (65 + 3)
    broken = create_scorer("float('nan')").score(VIDEO, terms="mine")
    assert (broken.status, broken.reward, broken.error) == (
        "failed",
        None,
        "the term 'mine' returned nan, expected a finite number",
    )
    with (
        serve_in_background(create_app(first)) as a,
        serve_in_background(create_app(second)) as b,
        RewardClient([a, b]) as client,
        pytest.raises(DynscError, match="are not comparable"),
    ):
        client.score([VIDEO] * 2, prompts=["a", "b"], terms="mine")


@pytest.mark.parametrize(
    ("functions", "cause"),
    [
        ({"motion": len}, "already"),
        ({"my term": len}, "lowercase"),
        ({"mine": "math"}, "MODULE:FUNCTION"),
        ({"mine": "json:nothing"}, "no attribute"),
        ({"mine": "missing.py:score"}, "No such file"),
        ({"mine": "json:__name__"}, "not a function"),
    ],
)
def test_invalid_custom_function_is_rejected_at_startup(functions, cause):
    with pytest.raises(DynscError, match=cause):
        Scorer("shapes", functions=functions)
