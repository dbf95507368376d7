import json
import re
from pathlib import Path

from dynsc.config.recipe import NftStage, Recipe, SftStage
from dynsc.config.stage import StageConfig
from tests.support.schema import REQUIRED, list_keys

PAGE = Path(__file__).parents[3] / "docs" / "recipes.md"


def format_default(key, default):
    if key.startswith("evaluation.sampler."):
        return "inherited"
    return "required" if default is REQUIRED else f"`{json.dumps(default)}`"


def test_recipes_page_lists_every_key_with_its_default():
    listed = set(re.findall(r"^\| `([\w.]+)` \| (.+?) \|", PAGE.read_text(), re.MULTILINE))
    keys = [pair for model in (Recipe, StageConfig, NftStage, SftStage) for pair in list_keys(model)]
    assert listed == {(key, format_default(key, default)) for key, default in keys}
