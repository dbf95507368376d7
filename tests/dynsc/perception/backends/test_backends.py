"""Other detectors and embedders, as tiny models of the real classes."""

__lazy_modules__ = ["open_clip", "timm"]

import json
import os
import sys
from importlib import import_module
from itertools import count
from types import SimpleNamespace

import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from dynsc import DynscError, Scorer
from dynsc.perception.backends import load_detector, load_embedder, network
from dynsc.perception.backends.protocol import Detection
from dynsc.perception.presets import PRESETS, find_preset
from tests.support.drawing import (
    BLUE,
    RED,
    Shape,
    create_steady_shapes,
    create_vanishing_shapes,
    render_video,
)
from tests.support.models import create_tiny_detr_preset
from tests.support.segmenter import train_segmenter


@pytest.fixture(scope="module")
def yolo(tmp_path_factory):
    weights = train_segmenter(tmp_path_factory.mktemp("yolo"))
    preset = PRESETS["yolo"].apply_overrides(f"yolo:{weights}", "outline")
    return preset.model_copy(update={"mutation": 0.1, "abrupt": 0.05, "same_look": 0.1})


@pytest.mark.parametrize("size", [(96, 96), (161, 91), (75, 131)])
@pytest.mark.slow
def test_yolo_reads_rgb_and_returns_masks_in_frame_coordinates(yolo, size):
    def render_frames(*shapes):
        return render_video(lambda t: shapes, seconds=0, size=size, background=(0, 0, 0)).frames

    shapes = {"red": Shape(0.25, 0.3, 0.18, color=RED), "blue": Shape(0.72, 0.7, 0.18, color=BLUE)}
    [detected] = load_detector(yolo.detector, 0, 0.4, "cpu").detect(render_frames(*shapes.values()))
    assert sorted(each.label for each in detected) == ["blue", "red"]
    for each in detected:
        truth, mask = render_frames(shapes[each.label])[0].max(-1) > 100, np.zeros(size[::-1], bool)
        mask[each.window] = each.mask > 0.5
        assert (truth & mask).sum() / (truth | mask).sum() > 0.7


def test_yolo_scorer_detects_an_event_and_is_uncalibrated(yolo):
    scorer = Scorer(yolo, "cpu")
    first, clean, again = (
        scorer.score(render_video(scene, fps=8))
        for scene in (create_vanishing_shapes, create_steady_shapes, create_vanishing_shapes)
    )
    assert [(event.kind, first.tracks[event.track - 1].label) for event in first.events] == [
        ("disappearance", "red")
    ]
    assert (clean.events, len(clean.tracks), clean.calibrated) == ([], 1, False)
    assert again == first


def test_classes_filter_the_subjects(yolo):
    score = Scorer(yolo.apply_overrides(classes=[" Blue"]), "cpu").score(
        render_video(create_vanishing_shapes, fps=8)
    )
    assert ([track.label for track in score.tracks], score.events) == (["blue"], [])
    with pytest.raises(DynscError, match="no class 'green'; it knows blue, red"):
        Scorer(yolo.apply_overrides(classes=["green"]), "cpu")


def test_ultralytics_installs_and_reports_nothing(yolo):
    assert not import_module("ultralytics.utils").AUTOINSTALL
    assert not import_module("ultralytics.utils.events").events.enabled


def test_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    monkeypatch.delitem(sys.modules, "dynsc.perception.backends.yolo", raising=False)
    with pytest.raises(DynscError, match="'yolo' extra"):
        Scorer("yolo")


def test_missing_yolo_weights_are_an_error(tmp_path):
    with pytest.raises(DynscError, match="can't load"):
        load_detector(f"yolo:{tmp_path}/mine.pt", 0, 0.5, "cpu")


@pytest.fixture
def float32(monkeypatch):
    monkeypatch.setattr(network, "select_dtype", lambda device: torch.float32)


@pytest.mark.usefixtures("float32")
@pytest.mark.slow
def test_open_clip_embedder_matches_open_clip(tmp_path):
    vision = '{"image_size": 32, "layers": 1, "width": 64, "patch_size": 8}'
    text = '{"context_length": 4, "vocab_size": 8, "width": 8, "heads": 1, "layers": 1}'
    (tmp_path / "tiny.json").write_text(f'{{"embed_dim": 16, "vision_cfg": {vision}, "text_cfg": {text}}}')
    open_clip.add_model_config(tmp_path / "tiny.json")
    model, _, preprocess = open_clip.create_model_and_transforms("tiny")
    torch.save(model.state_dict(), tmp_path / "tiny.pt")
    frame = render_video(create_steady_shapes, seconds=0, size=(32, 32)).frames[0]
    whole_frame = Detection(np.array([0.0, 0, 32, 32]), "", 1, np.ones((32, 32)))
    actual = load_embedder(f"open_clip:tiny/{tmp_path}/tiny.pt", 0, "cpu").embed([(frame, whole_frame)])
    expected = model.eval().encode_image(preprocess(Image.fromarray(frame))[None], normalize=True)
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "cause"), [("ViT-B-32", "with its weights"), ("ViT-B-32/openai", "ViT-B-32-quickgelu")]
)
def test_open_clip_needs_weights_and_the_architecture_that_fits_them(name, cause):
    with pytest.raises(DynscError, match=cause):
        load_embedder(f"open_clip:{name}", 0, "cpu")


@pytest.mark.usefixtures("float32")
def test_hub_detector_matches_the_stock_model(tmp_path):
    directory = create_tiny_detr_preset(tmp_path).detector
    model, frames = (
        transformers.AutoModelForObjectDetection.from_pretrained(directory),
        render_video(create_steady_shapes, seconds=0).frames,
    )
    for name, buffer in model.named_buffers():  # non-trivial statistics, to test batch norm folding
        buffer.copy_(torch.rand(buffer.shape, generator=torch.Generator().manual_seed(len(name))) + 0.5)
    model.save_pretrained(directory)
    processor = transformers.AutoImageProcessor.from_pretrained(directory, do_resize=False)
    [stock] = processor.post_process_object_detection(
        model(**processor(frames[0], return_tensors="pt")), 0, [(96, 96)]
    )
    best = load_detector(directory, 96 * 96, 0, "cpu").detect(frames)[0][0]
    np.testing.assert_allclose(
        best.box, stock["boxes"][stock["scores"].argmax()].detach().clamp(0, 96), atol=1e-2
    )
    assert best.confidence == pytest.approx(stock["scores"].max().item(), abs=1e-4)


@pytest.mark.usefixtures("float32")
def test_timm_embedder_matches_timm(tmp_path):
    model = timm.create_model("test_resnet").eval()
    config = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": model.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    frame = render_video(create_steady_shapes, seconds=0, size=(160, 160)).frames[0]
    whole_frame = Detection(np.array([0.0, 0, 160, 160]), "", 1, np.ones((160, 160)))
    actual = load_embedder(str(tmp_path), 160, "cpu").embed([(frame, whole_frame)])
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"crop_pct": 1})
    expected = torch.nn.functional.normalize(
        model.forward_features(preprocess(Image.fromarray(frame))[None]).mean((2, 3))
    )
    np.testing.assert_allclose(actual, expected.detach(), atol=1e-4)


def test_embedding_ignores_background_and_occluders(tmp_path):
    embedder = load_embedder(create_tiny_detr_preset(tmp_path).embedder, 56, "cpu")
    frame = render_video(lambda t: [Shape(0.5, radius=0.4)], seconds=0, size=(112, 112)).frames[0]
    detected = Detection(np.array([0.0, 0, 112, 112]), "", 1, occluders=[np.array([80.0, 0, 112, 112])])
    hidden, seen = frame.copy(), frame.copy()
    hidden[:, 90:] = hidden[:6, :6] = seen[40:70, 40:70] = 255
    plain, with_hidden, with_seen = embedder.embed([(each, detected) for each in (frame, hidden, seen)])
    assert np.array_equal(plain, with_hidden) and not np.allclose(plain, with_seen, atol=1e-3)


def test_preset_fingerprint_covers_local_weights_and_survives_serialization(tmp_path, monkeypatch):
    preset = create_tiny_detr_preset(tmp_path)
    (tmp_path / "preset.json").write_text(preset.model_dump_json())
    before = preset.fingerprint
    with monkeypatch.context() as patch:
        patch.delattr("hashlib.file_digest")  # unchanged weights are not read again
        assert find_preset(os.fspath(tmp_path / "preset.json")).fingerprint == before
    (tmp_path / "embedder" / "model.safetensors").write_bytes(b"retrained")
    assert preset.fingerprint != before


def test_score_fingerprint_covers_the_dtype_and_the_loaded_weights(tmp_path, monkeypatch):
    preset, fingerprints = create_tiny_detr_preset(tmp_path), set()
    for dtype in (torch.float32, torch.bfloat16):
        monkeypatch.setattr(network, "select_dtype", lambda device, dtype=dtype: dtype)
        fingerprints.add(Scorer(preset, "cpu").fingerprint)

    def load_other_revision(kind, name):
        model = network.load_pretrained(kind, name)
        next(model.parameters()).data += 1
        return model

    monkeypatch.setattr("dynsc.perception.backends.encoders.load_pretrained", load_other_revision)
    fingerprints.add(Scorer(preset, "cpu").fingerprint)
    assert len(fingerprints) == 3 and all(each.startswith(preset.fingerprint) for each in fingerprints)


def test_slow_nms_loses_no_frame(yolo, monkeypatch):
    detector, clock = load_detector(yolo.detector, 0, 0.4, "cpu"), count(step=10)
    monkeypatch.setattr("ultralytics.utils.nms.time", SimpleNamespace(time=lambda: next(clock)))
    assert all(detector.detect(render_video(create_steady_shapes, seconds=0.2).frames))
