import json
import subprocess
import sys

import pytest

SHIPPED = ("wan-1.3b-5s", "sana-2b-5s", "cogvideox-5b-i2v-6s")


def test_plan_is_a_table_or_json(dynsc):
    text, data = dynsc("plan", "wan-1.3b-5s"), dynsc("plan", "wan-1.3b-5s", "updates=3", "--json")
    assert (text.code, data.code) == (0, 0)
    assert "81 frames and 32,760 tokens" in text.out
    assert "smallest common size that fits is 24 GB" in text.out
    [stage] = json.loads(data.out)["stages"]
    assert (stage["updates"], stage["frames"], stage["card_gb"]) == (3, 81, 24)


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        (["cogvideox-5b-i2v-6s"], "Before training: image-to-video needs"),
        (
            ["wan-1.3b-5s", "stages.0.gradient_checkpointing=false"],
            "add stages.0.gradient_checkpointing=true",
        ),
        (["wan-1.3b-5s", "--gpu-memory", "4"], "GPU of 4 GB: use a GPU of 24 GB, or lower video.height"),
        (["wan-1.3b-curriculum", "--gpus", "8"], "Wall time on 8 x H100"),
        (["wan-1.3b-curriculum"], "every stage fits 80 GB"),
        (["demo"], "21 frames and 96 tokens"),
    ],
)
def test_plan_reports_missing_inputs_memory_and_clip_shape(dynsc, arguments, expected_text):
    result = dynsc("plan", *arguments)
    assert result.code == 0
    assert expected_text in " ".join(result.out.split())


def test_shipped_model_is_planned_without_torch_or_the_hub():
    script = (
        "import sys; from dynsc_console.commands.plan import run_command\n"
        f"for name in {SHIPPED}: run_command(name)\n"
        "sys.exit(bool({'torch', 'huggingface_hub'} & sys.modules.keys()))"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
