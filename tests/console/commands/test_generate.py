import json
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dynsc.api.video_directory import plan_videos
from dynsc.config.model import SamplerConfig
from dynsc.prompts import Prompt
from dynsc.video.encode import write_video
from tests.support.pipelines import (
    NEGATIVE,
    PIPELINES,
    PROMPT,
    create_first_frame,
    get_tiny_model_directory,
    load_stock_pipeline,
    sample_stock_pipeline,
)
from tests.support.runs import snapshot_directory
from tests.support.videos import read_frames

FAST_OPTIONS = ("--steps", 2, "--seconds", 1)


def read_listing(directory):
    return [json.loads(line) for line in Path(directory, "videos.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("name", ["wan", "sana-i2v"])
@pytest.mark.slow
def test_models_video_is_the_stock_pipelines_for_the_listed_seed(dynsc, name):
    Image.fromarray(create_first_frame().numpy()).save("first.png")
    image = ("--image", "first.png") if PIPELINES[name].needs_image else ()
    shape = ("--size", "64x32", "--fps", 8, "--guidance", 3, "--negative-prompt", NEGATIVE, *FAST_OPTIONS)
    rest = ("--prompt", "a dog", "--prompt", PROMPT, "--seed", 6, "--batch", 2, "--lossless", "--out", "o")
    assert dynsc("generate", get_tiny_model_directory(name), *image, *shape, *rest).code == 0
    assert [(row["prompt"], row["seed"]) for row in read_listing("o")] == [("a dog", 6), (PROMPT, 7)]
    pipeline = load_stock_pipeline(name)
    [expected] = sample_stock_pipeline(pipeline, 7, SamplerConfig(steps=2, guidance=3), "np")
    assert np.abs(read_frames("o")[1] - 255 * expected).max() < 0.6


@pytest.mark.parametrize("source", ["demo", "builtin:shapes"])
@pytest.mark.slow
def test_defaults_come_from_the_recipe_and_browsers_can_play_the_file(dynsc, source):
    result = dynsc("generate", source, "--limit", 1, "--out", "o")
    assert "21 frames of 64x64 at 4 fps, 8 steps" in result.out
    with av.open("o/videos/0000.mp4") as container:
        [stream] = container.streams
        assert (stream.cctx.codec.name, stream.cctx.pix_fmt, stream.average_rate, stream.frames) == (
            "h264",
            "yuv420p",
            4,
            21,
        )


@pytest.mark.slow
def test_repeated_command_generates_only_missing_videos(dynsc):
    command = ("generate", "demo", *FAST_OPTIONS, "--lossless", "--out", "o", "--limit")
    dynsc(*command, 2)
    first, second = sorted(Path("o/videos").iterdir())
    frames = read_frames("o")
    first.write_bytes(b"kept")
    second.unlink()
    assert "2 of 3 videos to make" in dynsc(*command, 3).out
    for change, cause in (("--seed", "seeds"), ("--guidance", "sampler"), ("--limit", "prompts")):
        result = dynsc(*command, 3, change, 2)
        assert result.code == 1 and cause in result.err
    assert first.read_bytes() == b"kept" and len(read_listing("o")) == 3
    first.unlink()
    assert np.abs(read_frames("o")[0].astype(int) - frames[1]).max() <= 1


def test_vbench_option_names_files_by_prompt(dynsc):
    Path("p.txt").write_text("a red circle, moving\n../a/b\n")
    result = dynsc("generate", "demo", *FAST_OPTIONS, "--prompts", "p.txt", "--vbench", "--out", "o")
    prompts = json.loads(Path("o/vbench_prompts.json").read_text())
    assert {path.name for path in Path("o/videos").iterdir()} == prompts.keys()
    assert list(prompts)[:5] == [f"a red circle, moving-{index}.mp4" for index in range(5)]
    assert list(prompts.values())[5:] == ["../a/b"] * 5 and "--prompt_file" in result.err


@given(
    st.lists(st.text("a./\\-0\0:é猫", min_size=1).flatmap(lambda text: st.sampled_from([text, text * 300])))
)
def test_any_prompts_give_distinct_plain_file_names(texts):
    names = [request.name for request in plan_videos([Prompt(text) for text in texts * 2], 2, 0, vbench=True)]
    assert len(set(names)) == 4 * len(texts)
    for name in names:
        assert len(name.encode()) <= 255 and name[0] not in ".-" and not set(name) & set("/\\\0:")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["dmeo"], "not a run directory, a recipe or a model"),
        (["demo", "--stage", "x"], "it has nft-5s"),
        (["builtin:shapes", "--base"], "is a model"),
        (["demo", "--size", "70x64"], "nearest is 64"),
        (["demo", "--size", "64"], "as in 832x480"),
        (["demo", "--seconds", "nan"], "positive number"),
        (["demo", "--prompt", " "], "empty"),
        (["demo", "--prompt", "a", "--prompts", "p.txt"], "not both"),
        (["demo", "--image", __file__], "text-to-video"),
        (["demo", "--image", "gone.png"], "no image gone.png"),
        (["demo", "--lora", "gone"], "no LoRA at gone"),
        (["demo", "--shift", "0"], "--shift must be a positive number"),
        (["demo", "--checkpoint", "last"], "needs a run directory"),
    ],
)
def test_invalid_arguments_are_refused_before_anything_is_written(dynsc, arguments, cause):
    result = dynsc("generate", *arguments, "--out", "o")
    assert result.code == 1 and cause in result.err and not Path("o").exists()


def test_unknown_model_needs_its_shape_and_image(dynsc):
    command = ("generate", get_tiny_model_directory("sana-i2v"), "--prompt", PROMPT, "--out", "o")
    assert "give --size, --fps and --seconds" in dynsc(*command).err
    assert "has no image" in dynsc(*command, "--size", "64x32", "--fps", 8, "--seconds", 1).err


def test_directory_with_other_files_is_refused(dynsc):
    Path("videos.jsonl").write_text("mine")
    assert "holds other files" in dynsc("generate", "demo", "--out", ".").err
    assert Path("videos.jsonl").read_text() == "mine"


@pytest.mark.parametrize("record", ['{"format": 1, "model": "other"}', "not JSON", ""])
def test_foreign_generation_json_is_not_replaced(dynsc, record):
    Path("generation.json").write_text(record)
    before = snapshot_directory(Path())
    assert "holds other files" in dynsc("generate", "demo", "--out", ".").err
    assert snapshot_directory(Path()) == before


def test_resume_removes_only_its_own_temporary_files(dynsc):
    command = ("generate", "demo", *FAST_OPTIONS, "--limit", 1, "--out", "o")
    dynsc(*command)
    temporary_name = f".draft-{'0' * 32}.mp4"
    stale, kept = (
        Path("o/videos", temporary_name),
        [Path("o/.draft-notes.md"), Path("o/other", temporary_name)],
    )
    for path in (stale, *kept):
        path.parent.mkdir(exist_ok=True)
        path.write_text("content")
    assert dynsc(*command).code == 0
    assert not stale.exists() and all(path.exists() for path in kept)


def test_second_generate_is_refused_while_the_first_one_finishes(dynsc, monkeypatch):
    command, concurrent_results = ("generate", "demo", *FAST_OPTIONS, "--limit", 2, "--out", "o"), []

    def write_after_second_generate(*arguments, **options):
        concurrent_results.append(dynsc(*command))
        write_video(*arguments, **options)

    monkeypatch.setattr("dynsc.api.generation.write_video", write_after_second_generate)
    assert dynsc(*command).code == 0 and len(read_frames("o")) == 2
    assert all(each.code == 1 and "another dynsc generate" in each.err for each in concurrent_results)


@pytest.mark.slow
def test_directory_from_the_first_release_resumes(dynsc):
    command = ("generate", "demo", *FAST_OPTIONS, "--out", "o", "--limit")
    dynsc(*command, 1)
    record = {
        "format": 1,
        "model": {
            "path": "builtin:shapes",
            "dtype": "float32",
            "negative_prompt": "",
            "prompt_suffix": "",
            "pipeline": None,
        },
        "adapter": None,
        "shape": {"frames": 5, "height": 64, "width": 64, "fps": 4.0},
        "sampler": {"steps": 2, "guidance": 1.0},
        "lossless": False,
    }
    Path("o/generation.json").write_text(json.dumps(record, indent=2))
    for option in ("--guidance", "--shift"):
        assert "differ in their sampler" in dynsc(*command, 2, option, 2).err
    assert "1 of 2 videos to make" in dynsc(*command, 2).out


@pytest.mark.parametrize("source", ["wan", "wan/weights.safetensors"])
def test_original_checkpoint_is_refused_with_the_expected_layout(dynsc, source):
    Path("wan").mkdir()
    Path("wan/config.json").write_text("{}")
    Path("wan/weights.safetensors").write_bytes(bytes(8))
    assert "is not a diffusers pipeline" in dynsc("generate", source, "--prompt", "a", "--out", "o").err
