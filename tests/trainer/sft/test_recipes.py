from dynsc.config.recipe import get_stage_name
from dynsc.runs.recipes import load_recipe


def test_curriculum_starts_as_the_paper_recipe_and_branches_at_each_length():
    alone, paper, curriculum = (load_recipe(f"wan-1.3b-{name}") for name in ("5s", "paper", "curriculum"))
    assert alone == paper.model_copy(update={"stages": paper.stages[1:]})
    assert paper == curriculum.model_copy(update={"stages": curriculum.stages[:2]})
    assert {
        get_stage_name(stage): get_stage_name(curriculum.get_parent_stage(stage))
        for stage in curriculum.stages[1:]
    } == {
        "nft-5s": "sft-5s",
        "sft-10s": "sft-5s",
        "nft-10s": "sft-10s",
        "sft-30s": "sft-10s",
        "nft-30s": "sft-30s",
    }
    seen = [
        each.updates * each.batch_size * each.clip_seconds / 3600 / 0.95 for each in curriculum.stages[::2]
    ]
    assert [round(hours, 6) for hours in seen] == [100, 100, 200]
