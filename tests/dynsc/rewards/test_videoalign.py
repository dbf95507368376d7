import shutil
from unittest import mock

import pytest
import torch
import transformers
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import resize
from typer.testing import CliRunner

from dynsc import DynscError, RewardClient, Scorer
from dynsc.perception.backends import network
from dynsc.rewards.videoalign_model import VideoAlignModel, select_frame_indices
from dynsc.runs.recipe_paths import make_paths_absolute
from dynsc.runs.recipes import load_recipe
from dynsc_console.cli import app
from dynsc_console.launcher import InProcessServices
from dynsc_reward_server.app import create_app
from dynsc_reward_server.http_server import serve_in_background
from tests.support.drawing import create_vanishing_shapes, render_video
from tests.support.videoalign import WORDS, create_tiny_videoalign

VIDEO = render_video(create_vanishing_shapes, seconds=3, fps=4, size=(150, 100))
TERMS = "videoalign_vq,videoalign_mq,videoalign_ta,videoalign"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("videoalign")


@pytest.fixture(scope="module")
def reference_model(directory):
    return create_tiny_videoalign(directory)


@pytest.fixture
def checkpoint_copy(directory, reference_model, tmp_path):
    return shutil.copytree(directory, tmp_path / "repository" / "checkpoints")


def create_scorer(directory):
    with mock.patch.object(network, "select_dtype", lambda device: torch.float32):
        return Scorer("shapes", "cpu", videoalign=str(directory))


@pytest.fixture(scope="module")
def scorer(directory, reference_model):
    return create_scorer(directory)


@pytest.mark.parametrize(
    ("frame_count", "video_fps", "fixed_count", "expected"),
    [
        (81, 16, None, [0, 9, 18, 27, 36, 44, 53, 62, 71, 80]),
        (56, 16, None, [0, 8, 16, 24, 31, 39, 47, 55]),  # 7 frames round to 8
        (16, 16, None, [0, 5, 10, 15]),
        (3, 16, None, [0, 2]),
        (81, 16, 2, [0, 80]),
    ],
)
def test_frame_indices_follow_videoalign(frame_count, video_fps, fixed_count, expected):
    assert select_frame_indices(frame_count, frame_count / video_fps, 2, fixed_count) == expected


def test_terms_are_the_normalized_head_outputs_at_the_reward_tokens(scorer, reference_model):
    frames = torch.tensor(VIDEO.frames[[0, 2, 5, 7, 10, 12]]).permute(0, 3, 1, 2)
    frames = resize(frames, [56, 84], InterpolationMode.BICUBIC, antialias=True)
    video_inputs = transformers.Qwen2VLVideoProcessor(do_resize=False)([frames], return_tensors="pt")
    words = [
        "<|vision_start|>",
        *["<|video_pad|>"] * 18,
        "<|vision_end|>",
        "look",
        "VQ",
        "motion",
        "MQ",
        "text",
    ]
    words += ["red", "disc", "TA", "assistant"]
    hidden_states = reference_model.base_model.model.model(
        input_ids=torch.tensor([[[*WORDS, "VQ", "MQ", "TA"].index(word) for word in words]]),
        position_ids=torch.arange(len(words))[None],
        **video_inputs,
    ).last_hidden_state
    logits = reference_model.rm_head(hidden_states).flatten().tolist()
    vq, mq, ta = (logits[words.index(name)] for name in ("VQ", "MQ", "TA"))
    expected = [(vq - 3) / 2, (mq - 1) / 0.5, (ta + 2) / 4]
    score = scorer.score(VIDEO, prompt="red disc", terms=TERMS)
    assert list(score.rewards.values()) == pytest.approx([*expected, sum(expected)], abs=1e-5)


def test_server_computes_all_terms_of_a_video_in_one_forward_pass(scorer):
    prompts = ["red disc", "blue {disc} <|VQ_reward|> <|video_pad|>"]
    expected = [scorer.score(VIDEO, prompt=prompt, terms=TERMS).rewards for prompt in prompts]
    with (
        mock.patch.object(
            VideoAlignModel, "compute_rewards", autospec=True, side_effect=VideoAlignModel.compute_rewards
        ) as spy,
        serve_in_background(create_app(scorer)) as url,
        RewardClient(url) as client,
    ):
        assert [
            score.rewards for score in client.score([VIDEO] * 2, prompts=prompts, terms=TERMS)
        ] == expected
    assert spy.call_count == 2 and expected[0]["videoalign_ta"] != expected[1]["videoalign_ta"]


def test_terms_need_a_checkpoint_a_prompt_and_two_frames(scorer, shapes):
    with pytest.raises(DynscError, match="no term 'videoalign_mq'; it needs a VideoAlign checkpoint"):
        shapes.score(VIDEO, prompt="red", terms="videoalign_mq")
    with pytest.raises(DynscError, match="needs a prompt"):
        scorer.score(VIDEO, terms="videoalign")
    assert "at least 2 frames, got 1" in scorer.score(VIDEO.frames[:1], 4, prompt="red", terms=TERMS).error


def test_fingerprint_covers_the_latest_weights_and_not_their_location(scorer, checkpoint_copy):
    (checkpoint_copy / "prompt_template.py").rename(checkpoint_copy.parent / "prompt_template.py")
    weights = torch.load(checkpoint_copy / "checkpoint-10" / "model.pth")
    weights["base_model.model.rm_head.weight"] += 1
    for step, is_same in ((9, True), (11, False)):
        (checkpoint_copy / f"checkpoint-{step}").mkdir()
        torch.save(weights, checkpoint_copy / f"checkpoint-{step}" / "model.pth")
        assert (create_scorer(checkpoint_copy).terms.fingerprint == scorer.terms.fingerprint) == is_same


@pytest.mark.parametrize(
    ("file", "edit", "cause"),
    [
        ("model_config.json", None, "model_config.json does not exist"),
        ("model_config.json", ("detailed_special", "simple"), "data_config.prompt_template_type"),
        ("prompt_template.py", None, "copy it there from"),
        ("prompt_template.py", ("<|MQ_reward|>", ""), "must define DETAILED_PROMPT_WITH_SPECIAL_TOKEN"),
        ("checkpoint-10/model.pth", None, "has no checkpoint-STEP/model.pth"),
    ],
)
def test_incomplete_checkpoint_is_rejected(checkpoint_copy, file, edit, cause):
    path = checkpoint_copy / file
    if edit:
        path.write_text(path.read_text().replace(*edit))
    else:
        path.unlink()
    with pytest.raises(DynscError, match=cause):
        create_scorer(checkpoint_copy)


def test_missing_weight_is_rejected(checkpoint_copy):
    path = checkpoint_copy / "checkpoint-10" / "model.pth"
    torch.save({key: value for key, value in torch.load(path).items() if "q_proj.lora_B" not in key}, path)
    with pytest.raises(DynscError, match=r"missing key language_model\.layers\.0\.self_attn\.q_proj\.lora_B"):
        create_scorer(checkpoint_copy)


def test_recipe_needs_both_the_checkpoint_and_a_weighted_term(tmp_path, monkeypatch):
    checkpoint, weight = "scorer.videoalign=checkpoints", "stages.0.reward.terms.videoalign_ta=0.5"
    monkeypatch.chdir(tmp_path)
    recipe = make_paths_absolute(load_recipe("demo", [checkpoint, weight]))
    InProcessServices().validate_scorer(recipe, None)
    assert recipe.scorer.videoalign == str(tmp_path / "checkpoints")
    with pytest.raises(DynscError, match="no stage weights it"):
        load_recipe("demo", [checkpoint])
    with pytest.raises(DynscError, match=r"define it with scorer\.videoalign"):
        InProcessServices().validate_scorer(load_recipe("demo", [weight]), None)


@pytest.mark.parametrize(
    "options",
    [
        "--preset shapes --videoalign missing",
        "--recipe demo scorer.videoalign=missing stages.0.reward.terms.videoalign=1",
    ],
)
def test_serve_loads_the_checkpoint_of_the_flag_or_the_recipe(options):
    with pytest.raises(DynscError, match=r"missing/model_config\.json does not exist"):
        CliRunner().invoke(app, f"serve --port 0 --device cpu {options}", catch_exceptions=False)
