"""The measures with networks, on tiny random models of the real classes."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from torch.nn import functional
from torchvision.transforms import v2

from dynsc import DynscError, Video
from dynsc.whole_frame.measures import MEASURES, VIDEO_FEATURES, WholeFrameModels
from dynsc.whole_frame.scorer import WholeFrameScorer, compute_consistency
from tests.support.drawing import create_vanishing_shapes, render_video
from tests.support.models import create_tiny_whole_frame_models

VIDEO = render_video(create_vanishing_shapes, seconds=4.5, fps=4, size=(48, 32))
PROMPT = "a red disc"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return create_tiny_whole_frame_models(tmp_path_factory.mktemp("whole_frame"))


@pytest.fixture(scope="module")
def scorer(models):
    return WholeFrameScorer([*MEASURES, VIDEO_FEATURES], "cpu", models)


@pytest.fixture(scope="module")
def values(scorer):
    return scorer.score_frames(iter(VIDEO), PROMPT)  # an iterator allows only one pass


def assert_consistency_matches(actual, embeddings):
    expected = compute_consistency(functional.normalize(embeddings).detach().double().numpy())
    assert 1 - actual == pytest.approx(1 - expected, rel=0.01) and expected < 0.9999


def test_consistency_averages_clamped_similarities_to_the_previous_and_first_frames():
    angles = np.radians([0, 60, 120])
    assert compute_consistency(np.column_stack([np.cos(angles), np.sin(angles)])) == pytest.approx(1.5 / 4)


def test_values_are_json_and_do_not_depend_on_the_selection(scorer, values):
    assert json.loads(json.dumps(values)) == values and None not in values.values()
    names = ["prompt_alignment", VIDEO_FEATURES]
    assert scorer.score_frames(VIDEO, PROMPT, names) == {name: values[name] for name in names}


@pytest.mark.parametrize("model_type", ["dinov2", "vit"])
def test_subject_consistency_uses_the_class_token_of_uncropped_frames(models, tmp_path, model_type):
    options = {}
    if model_type == "vit":
        options = {"interpolate_pos_encoding": True}
        config = transformers.ViTConfig(
            hidden_size=24,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=24,
            initializer_range=0.2,
        )
        shutil.copytree(models.subject, tmp_path, dirs_exist_ok=True)
        torch.manual_seed(0)
        transformers.ViTModel(config, add_pooling_layer=False).save_pretrained(tmp_path)
        models = replace(models, subject=str(tmp_path))
    processor = transformers.AutoImageProcessor.from_pretrained(models.subject)
    images = v2.Resize(224, antialias=False)(torch.tensor(VIDEO.frames[::6]).permute(0, 3, 1, 2) / 255)
    model = transformers.AutoModel.from_pretrained(models.subject)
    output = model(v2.Normalize(processor.image_mean, processor.image_std)(images), **options)
    actual = WholeFrameScorer(["subject_consistency"], "cpu", models).score_frames(
        Video(VIDEO.frames[::6], 4)
    )
    assert_consistency_matches(actual["subject_consistency"], output.last_hidden_state[:, 0])


def test_clip_measures_match_the_stock_model(models, values):
    images = transformers.AutoImageProcessor.from_pretrained(models.clip)(
        list(VIDEO.frames), return_tensors="pt"
    )
    tokens = transformers.AutoTokenizer.from_pretrained(models.clip)([PROMPT], return_tensors="pt")
    output = transformers.CLIPModel.from_pretrained(models.clip)(tokens.input_ids, images.pixel_values)
    assert_consistency_matches(values["background_consistency"], output.image_embeds)
    expected = (output.image_embeds @ output.text_embeds.T).mean().item()
    assert values["prompt_alignment"] == pytest.approx(expected, abs=1e-5)


def test_prompt_alignment_truncates_a_long_prompt_and_is_undefined_without_one(scorer):
    video, names = Video(VIDEO.frames[:2], 4), ["prompt_alignment"]
    long, longer, empty, missing = (
        scorer.score_frames(video, prompt, names)["prompt_alignment"]
        for prompt in ("red " * 100, "red " * 200, " ", None)
    )
    assert long == longer and -1 < long < 1 and empty is missing is None


@pytest.mark.parametrize(
    ("frame_count", "fps", "clips"),
    [(9, 8, [[0, 1, 2, 3], [4, 5, 6, 7]]), (8, 16, [[0, 2, 4, 6]]), (2, 8, [[0, 0, 1, 1]])],
)
def test_video_features_average_the_stock_classifier_over_clips(models, scorer, frame_count, fps, clips):
    model = transformers.AutoModelForVideoClassification.from_pretrained(models.video)
    processor = transformers.AutoImageProcessor.from_pretrained(models.video)
    expected = model(**processor([list(VIDEO.frames[clip]) for clip in clips], return_tensors="pt")).logits
    features = scorer.score_frames(Video(VIDEO.frames[:frame_count], fps), names=[VIDEO_FEATURES])[
        VIDEO_FEATURES
    ]
    torch.testing.assert_close(torch.tensor(features["logits"]), expected.mean(0))
    torch.testing.assert_close(model.classifier(torch.tensor(features["embedding"])), expected.mean(0))


def test_fingerprint_depends_only_on_the_measures_own_weights(models, scorer, tmp_path):
    shutil.copytree(models.clip, tmp_path, dirs_exist_ok=True)
    copy = WholeFrameScorer(models=replace(models, clip=str(tmp_path)))

    def list_changed():
        return [name for name in scorer.names if copy.get_fingerprint(name) != scorer.get_fingerprint(name)]

    assert list_changed() == []
    (tmp_path / "model.safetensors").write_bytes(b"retrained")
    assert list_changed() == ["background_consistency", "prompt_alignment"]


def test_unknown_name_and_unusable_model_are_rejected(models, tmp_path):
    with pytest.raises(DynscError, match="unknown whole-frame measure 'fid'; expected one of subject_"):
        WholeFrameScorer(["fid"])
    with pytest.raises(DynscError, match="can't load"):
        WholeFrameScorer([VIDEO_FEATURES], "cpu", WholeFrameModels(video=str(tmp_path))).load_models()
    with pytest.raises(DynscError, match="must be a DINO transformer, got 'clip'"):
        WholeFrameScorer(["subject_consistency"], "cpu", replace(models, subject=models.clip)).load_models()
