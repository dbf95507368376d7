"""The sizes that `dynsc plan` uses for the newer model families, against configs and traces."""

from dataclasses import replace

import pytest

from dynsc.runs.recipes import load_recipe
from dynsc_trainer.planning import estimate_recipe
from dynsc_trainer.planning.published import get_architecture
from tests.support.pipelines import load_tiny_generator
from tests.support.tracing import WAN_14B, load_on_meta, save_configs
from tests.trainer.planning.test_estimates import (
    NO_TABLES,
    ONE_TRAINED_TIMESTEP,
    get_sample_cost,
    trace_training_sample,
)

TI2V_IMAGE = ["model.pipeline=WanImageToVideoPipeline", *NO_TABLES]
HUNYUAN_IMAGE = ["model.path=hunyuanvideo-community/HunyuanVideo-1.5-Diffusers-480p_i2v", *NO_TABLES]


@pytest.mark.parametrize(
    ("name", "recipe_name", "changes"),
    [
        ("wan", "wan-14b-5s", []),
        ("wan-ti2v", "wan2.2-5b-5s", []),
        ("wan-ti2v-i2v", "wan2.2-5b-5s", TI2V_IMAGE),
        ("wan-a14b", "wan2.2-a14b-5s", []),
        ("wan-a14b-i2v", "wan2.2-a14b-i2v-5s", []),
        ("ltx2", "ltx2-5s", []),
        ("hunyuan", "hunyuan1.5-5s", []),
        ("hunyuan-i2v", "hunyuan1.5-5s", HUNYUAN_IMAGE),
        ("cosmos-i2v", "cosmos-2b-i2v-6s", []),
    ],
)
@pytest.mark.slow
def test_recipe_fits_a_gpu_and_its_published_architecture_matches_the_configs(
    tmp_path, name, recipe_name, changes
):
    recipe = load_recipe(recipe_name, changes)
    assert estimate_recipe(recipe).stages[0].card_gb
    directory = save_configs(name, tmp_path, **WAN_14B if name == "wan" else {})
    loaded = load_tiny_generator(name, directory).architecture
    counts = {
        key: pytest.approx(getattr(loaded, key), rel=2e-3)
        for key in ("parameters", "text_encoder_parameters")
    }
    assert get_architecture(recipe.model) == replace(loaded, **counts)


@pytest.mark.parametrize(
    ("name", "recipe_name", "changes"),
    [
        ("wan-ti2v-i2v", "wan2.2-5b-5s", TI2V_IMAGE),
        ("ltx2", "ltx2-5s", []),
        ("hunyuan", "hunyuan1.5-5s", []),
        ("cosmos-i2v", "cosmos-2b-i2v-6s", []),
    ],
)
@pytest.mark.slow
def test_block_costs_match_a_trace_at_full_width_and_four_layers(tmp_path, name, recipe_name, changes):
    generator = load_on_meta(name, tmp_path, num_layers=4)
    recipe = load_recipe(recipe_name, [*ONE_TRAINED_TIMESTEP, *changes, f"model.path={tmp_path}"])
    flops, peak = trace_training_sample(name, generator, recipe)
    assert get_sample_cost(recipe, "flops_by_part") == pytest.approx(flops, rel=0.1)
    assert estimate_recipe(recipe).stages[0].bytes_by_part["training"] == pytest.approx(peak, rel=0.1)
