from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from dynsc.perception.presets import PRESETS
from dynsc_console import launcher


def test_recipe_supplies_classes_and_functions_and_flags_add_to_them(dynsc, monkeypatch):
    descriptions = []
    monkeypatch.setattr(
        launcher, "serve_app", lambda app, _: descriptions.append(TestClient(app).get("/v1/preset").json())
    )
    Path("terms.py").write_text("def score(frames, prompt):\n    return 1.0\n")
    overrides = (
        "scorer.classes=[shape]",
        "scorer.functions={first: 'terms.py:score'}",
        "stages.0.reward.terms.first=1",
    )
    options = ("--function", "second=terms.py:score", "--port", 0, "--device", "cpu")
    result = dynsc("serve", "--recipe", "demo", *overrides, *options)
    assert result.code == 0 and result.out.startswith("Serving shapes@")
    [description] = descriptions
    assert description["preset"] == PRESETS["shapes"].apply_overrides(classes=["shape"]).fingerprint
    assert {"first", "second"} <= set(description["terms"])


@pytest.mark.parametrize(
    ("options", "expected"), [((), "recipe/weights"), (("--clip", "flag/weights"), "flag/weights")]
)
def test_recipe_supplies_the_clip_model_unless_the_flag_is_given(dynsc, monkeypatch, options, expected):
    def raise_clip_name(*_, clip, **__):
        raise LookupError(clip)

    monkeypatch.setattr(launcher, "Scorer", raise_clip_name)
    with pytest.raises(LookupError, match=expected):
        dynsc(
            "serve",
            "--recipe",
            "demo",
            "scorer.clip=recipe/weights",
            "stages.0.reward.terms.prompt_match=1",
            "--port",
            0,
            "--device",
            "cpu",
            *options,
        )
