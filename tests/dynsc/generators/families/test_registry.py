"""Model families of other packages, registered as entry points."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from dynsc.errors import DynscError
from dynsc.generators.families.conformance import ConformanceSuite
from dynsc.generators.families.wan import Wan
from tests.support.pipelines import SHAPE, get_tiny_model_directory, load_tiny_generator

WAN_PLUGINS = """
from dynsc.generators.families.base import FlowMatchingGenerator
from dynsc.generators.families.wan import Wan

class First(Wan): ...
class Second(Wan): ...
class Declining(Wan):
    matches_checkpoint = classmethod(lambda cls, loader: False)
"""
CUSTOM_PIPELINE = """
import diffusers
from diffusers import ModelMixin
from dynsc.generators.families.wan import Wan

class CustomPipeline(diffusers.WanPipeline): ...
class CustomTransformer(diffusers.WanTransformer3DModel): ...
class Custom(Wan):
    pipeline_class = CustomPipeline
    transformer_class = CustomTransformer
"""


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    def write_distribution(source, *entry_points):
        metadata = tmp_path / "site" / "my_family-1.0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text("Name: my-family\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text("\n".join(["[dynsc.model_families]", *entry_points]))
        (metadata.parent / "my_family.py").write_text(source)
        monkeypatch.syspath_prepend(metadata.parent)

    yield write_distribution
    sys.modules.pop("my_family", None)


@pytest.mark.parametrize(("plugin", "expected"), [("First", "First"), ("Declining", "Wan")])
def test_entry_point_takes_precedence_if_it_matches_the_checkpoint(install_plugin, plugin, expected):
    install_plugin(WAN_PLUGINS, f"WanPipeline = my_family:{plugin}")
    assert type(load_tiny_generator("wan")).__name__ == expected


def test_entry_point_of_another_pipeline_is_not_imported(install_plugin):
    install_plugin("raise RuntimeError('broken')", "OtherPipeline = my_family:Other")
    assert type(load_tiny_generator("wan")) is Wan
    with pytest.raises(DynscError, match=r"supported: WanPipeline, .*OtherPipeline\. To add a model family"):
        load_tiny_generator("wan", pipeline="UnknownPipeline")


@pytest.mark.parametrize(
    ("source", "objects", "cause"),
    [
        ("raise RuntimeError('broken')", ["First"], "can't import .* my_family:First .*RuntimeError: broken"),
        (WAN_PLUGINS, ["__name__"], "expected a subclass of BaseGenerator"),
        (WAN_PLUGINS, ["FlowMatchingGenerator"], "does not implement geometry, get_ffn_width"),
        (WAN_PLUGINS, ["First", "Second"], "my_family:First and my_family:Second .* expected one"),
    ],
    ids=["import", "type", "abstract", "ambiguous"],
)
def test_invalid_entry_point_error_names_the_cause(install_plugin, source, objects, cause):
    install_plugin(source, *(f"WanPipeline = my_family:{name}" for name in objects))
    with pytest.raises(DynscError, match=cause):
        load_tiny_generator("wan")


@pytest.mark.slow
def test_family_with_its_own_pipeline_and_transformer_classes_loads_and_saves(install_plugin, tmp_path):
    install_plugin(CUSTOM_PIPELINE, "CustomPipeline = my_family:Custom")
    index_path = shutil.copytree(get_tiny_model_directory("wan"), tmp_path / "model") / "model_index.json"
    changes = {"_class_name": "CustomPipeline", "transformer": ["my_family", "CustomTransformer"]}
    index_path.write_text(json.dumps(json.loads(index_path.read_text()) | changes))
    suite = ConformanceSuite(load_tiny_generator("wan", index_path.parent).spec, SHAPE)
    assert type(suite.generator.transformer).__name__ == "CustomTransformer"
    suite.check_architecture()
    suite.check_merged_export()


@pytest.mark.slow
def test_example_family_in_the_manual_conforms(install_plugin):
    page = (Path(__file__).parents[4] / "docs" / "model-families.md").read_text()
    module, check = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    [entry_point] = re.findall(r'^(\w+ = )"(my_family:\w+)"$', page, re.MULTILINE)
    install_plugin(module, "".join(entry_point))
    namespace = {}
    exec(check.replace("tiny-skyreels", str(get_tiny_model_directory("skyreels"))), namespace)
    assert type(namespace["suite"].generator).__module__ == "my_family"
