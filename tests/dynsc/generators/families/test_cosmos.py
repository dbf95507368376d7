import pytest
import torch
from diffusers.pipelines.cosmos import pipeline_cosmos2_5_predict

from dynsc.errors import DynscError
from tests.support.pipeline_components import MockGuardrail
from tests.support.pipelines import NEGATIVE, load_tiny_generator


def test_missing_guardrail_is_an_error(monkeypatch):
    def raise_import_error():
        raise ImportError("`cosmos_guardrail` is not installed")

    monkeypatch.setattr(pipeline_cosmos2_5_predict, "CosmosSafetyChecker", raise_import_error)
    with pytest.raises(DynscError, match="requires NVIDIA's guardrail: `cosmos_guardrail` is not installed"):
        load_tiny_generator("cosmos-i2v").encode_prompts(["a cat"])


def test_blocked_prompt_is_an_error_that_names_it(monkeypatch):
    monkeypatch.setattr(MockGuardrail, "check_text_safety", lambda self, prompt: prompt == "a cat")
    with pytest.raises(DynscError, match="blocks the prompt 'a dog'"):
        load_tiny_generator("cosmos-i2v").encode_prompts([NEGATIVE, "a cat", "a dog"])


def test_decoding_returns_the_guardrails_frames_and_blacks_out_a_blocked_video(monkeypatch, caplog):
    generator = load_tiny_generator("cosmos-i2v")
    latents = torch.randn(2, 16, 2, 2, 2, generator=torch.Generator().manual_seed(0))
    unfiltered, is_blocked = generator.decode(latents), iter([True, False])
    monkeypatch.setattr(
        MockGuardrail, "check_video_safety", lambda self, frames: None if next(is_blocked) else frames // 2
    )
    blocked, filtered = generator.decode(latents)
    assert unfiltered[0].any() and not blocked.any() and filtered.equal(unfiltered[1] // 2)
    assert caplog.text.count("guardrail blocked a video") == 1
