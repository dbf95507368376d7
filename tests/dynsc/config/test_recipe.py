import pytest

import dynsc_configs
from dynsc.config.model import SamplerConfig
from dynsc.config.nft import NftStage, PromptFiles
from dynsc.errors import DynscError
from dynsc.runs.recipe_paths import get_paths, make_paths_absolute
from dynsc.runs.recipes import load_recipe
from dynsc_trainer.nft.prompts import PromptSets


@pytest.mark.parametrize("name", dynsc_configs.list_recipes())
def test_shipped_recipes_take_the_top_level_overrides(name):
    recipe = load_recipe(name, ["seed=3", "updates=7", "stages.0.optimizer.learning_rate=1e-5"])
    assert (recipe.seed, recipe.stages[0].optimizer.learning_rate) == (3, 1e-5)
    assert set(map(recipe.get_update_count, recipe.stages)) == {7}


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("update=3", "unknown key 'update'; did you mean 'updates'"),
        (
            "stages.0.objective.timestep=3",
            r"stages\.0\.objective: unknown key 'timestep'; did you mean 'timesteps'\?$",
        ),
        ("updates=0", "updates: Input should be greater than 0"),
        ("updates", "key=value"),
        ("stages.3.groups=2", "can't apply"),
        ("stages.0.objective.timesteps=50", "expected at most 2"),
        ("stages.0.optimizer.learning_rate=.nan", "learning_rate"),
    ],
)
def test_invalid_override_is_named_in_the_error(override, cause):
    with pytest.raises(DynscError, match=cause):
        load_recipe("demo", [override])


def test_text_is_not_interpolated():
    assert (
        load_recipe("demo", ["model.negative_prompt=${oc.env:HOME}"]).model.negative_prompt
        == "${oc.env:HOME}"
    )


def test_recipe_saved_on_windows_loads(tmp_path):
    text = dynsc_configs.list_recipes()["demo"].read_text()
    (tmp_path / "mine.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load_recipe(str(tmp_path / "mine.yaml")) == load_recipe("demo")


def test_held_out_prompts_must_be_held_out(tmp_path):
    for name, text in {"train": "a cat", "select": "a dog", "report": "A Cat"}.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(DynscError, match=r"prompts\.report must be held out"):
        PromptSets.from_files(
            PromptFiles(**{name: str(tmp_path / name) for name in PromptFiles.model_fields}),
            needs_image=False,
        )


def test_every_shared_prompt_is_named_at_once(tmp_path):
    lists = {"train": "a cat\na dog\na hen", "select": "a hen", "report": "a cat\na dog\na fox"}
    for name, text in lists.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(DynscError, match=r"prompts\.select .* 'a hen'; prompts\.report .* 'a cat', 'a dog'$"):
        PromptSets.from_files(
            PromptFiles(**{name: str(tmp_path / name) for name in lists}), needs_image=False
        )


@pytest.mark.parametrize("key", SamplerConfig.model_fields)
@pytest.mark.parametrize("shipped", ["demo", "wan-1.3b-5s"])
def test_evaluation_inherits_each_sampler_key_that_is_not_given(shipped, key):
    [stage] = load_recipe(shipped, [f"stages.0.sampler.{key}=7"]).stages
    given = {"steps": {"demo": 8, "wan-1.3b-5s": 40}[shipped]}
    assert stage.evaluation.sampler == stage.sampler.model_copy(update=given)
    bare = NftStage(kind="nft", prompts=stage.prompts, sampler=SamplerConfig(**{key: 17}))
    assert bare.evaluation.sampler == bare.sampler


def test_override_can_name_every_stage_of_one_kind():
    stages = load_recipe("wan-1.3b-curriculum", ["stages.nft.lag=1", "stages.sft={batch_size: 4}"]).stages
    assert [stage.lag if stage.kind == "nft" else stage.batch_size for stage in stages] == [4, 1] * 3


def test_every_path_is_made_absolute_and_every_name_is_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "detr").touch()
    overrides = ["start_lora=a", "model.frozen_loras=[{path: b}]", "stages.0.footage.scans=c"]
    paths = get_paths(
        make_paths_absolute(load_recipe("wan-1.3b-paper", [*overrides, "stages.1.prompts.train=d"]))
    )
    assert paths == {
        "model.path": "Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
        "start_lora": str(tmp_path / "a"),
        "model.frozen_loras.0.path": str(tmp_path / "b"),
        "stages.0.data": str(tmp_path / "data/driving/5s"),
        "stages.0.footage.scans": str(tmp_path / "c"),
        "stages.1.preset": "detr",
        "stages.1.prompts.train": str(tmp_path / "d"),
    }


def test_scorer_function_without_a_weight_is_refused():
    with pytest.raises(DynscError, match=r"set stages\.nft\.reward\.terms\.mine"):
        load_recipe("demo", ["scorer.functions.Mine=rewards.py:score"])


def test_scorer_function_file_is_made_absolute_and_a_module_is_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    functions = "scorer.functions={a: 'rewards.py:score', b: 'package.module:score'}"
    recipe = make_paths_absolute(load_recipe("demo", [functions, "stages.0.reward.terms={a: 1, b: 1}"]))
    assert recipe.scorer.functions == {"a": f"{tmp_path}/rewards.py:score", "b": "package.module:score"}
