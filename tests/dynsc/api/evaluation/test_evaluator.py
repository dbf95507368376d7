import csv
import json
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

import dynsc
from dynsc.api.evaluation.model_sources import parse_models
from dynsc.api.evaluation.results import Evaluation
from dynsc.api.evaluation.workers import DeviceWorker
from dynsc.perception.presets import PRESETS
from tests.support.evaluation import PROMPTS, write_models, write_shape_video
from tests.support.models import create_tiny_whole_frame_models
from tests.support.runs import snapshot_directory

MODELS = ["faulty", "steady"]


@pytest.fixture(scope="module")
def evaluated_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    write_models(directory)
    dynsc.evaluate_models(
        [directory / name for name in MODELS], directory / "first", preset="shapes", measures="none"
    )
    return directory


@pytest.fixture(autouse=True)
def working_directory(evaluated_directory, tmp_path, monkeypatch):
    shutil.copytree(evaluated_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def evaluate(models=MODELS, directory="output", **options):
    defaults = {
        "preset": "shapes",
        "measures": "none",
        "prompt_file": "prompts.csv",
        "cache_directory": "first/cache",
    }
    return dynsc.evaluate_models(models, directory, **defaults | options)


def read_csv_rows(name):
    with Path("output", name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def get_rows(result):
    return [row for section in result.evaluation.sections for row in section.rows]


def test_table_has_the_scorers_means_by_model_and_scenario(shapes):
    result = evaluate()
    [section] = result.evaluation.sections
    assert section.title == "Videos, compared at 2.75 s (11 frames at 4 fps), 64x64"
    rewards = [shapes.score(f"faulty/{prompt}-0.mp4").reward for prompt in PROMPTS]
    assert section.get_row("faulty").cells["reward"].mean == pytest.approx(sum(rewards) / 6)
    assert section.get_row("faulty", "odd").cells["reward"].mean == pytest.approx(sum(rewards[1::2]) / 3)
    cell = section.get_row("steady").cells["sr"]
    assert (cell.mean, cell.rank, cell.difference.mean, cell.is_significant) == (0, 1, -1, True)
    assert (
        section.comparisons["steady"]
        == dynsc.compare_videos(*MODELS, preset="shapes", cache_directory="first/cache").comparison
    )

    assert Evaluation.model_validate_json(Path("output/evaluation.json").read_bytes()) == result.evaluation
    [row] = [
        row
        for row in read_csv_rows("table.csv")
        if (row["model"], row["scenario"], row["measure"]) == ("steady", "all", "sr")
    ]
    assert [row[key] for key in ("mean", "rank", "difference_mean", "fps", "width")] == [
        "0.0",
        "1",
        "-1.0",
        "4.0",
        "64",
    ]
    video = read_csv_rows("videos.csv")[1]
    assert (video["prompt"], video["scenario"], float(video["reward"])) == ("shape 1", "odd", rewards[1])
    assert r"| all | faulty | 6 | 0 | 1.00 \[1.00, 1.00\] #2 |" in Path("output/table.md").read_text()
    assert r"all & faulty & 6 & 0 & 1.00 {[}1.00, 1.00{]} \#2 &" in Path("output/table.tex").read_text()


def test_cache_is_keyed_by_content_and_fingerprint():
    Path("faulty").rename("renamed")
    assert evaluate(["renamed", "steady"]).scored_count == 0
    write_shape_video(Path("steady/shape 0-0.mp4"), 7)
    assert evaluate(["steady"]).scored_count == 1
    Path("preset.json").write_text(PRESETS["shapes"].model_copy(update={"mutation": 0.06}).model_dump_json())
    assert evaluate(["steady"], preset="preset.json").scored_count == 6
    for path in Path("first/cache").rglob("*.json"):
        path.write_text("{")
    assert evaluate(["steady"]).scored_count == 6


def test_interrupted_evaluation_keeps_its_scores(monkeypatch):
    score_video, calls = DeviceWorker.score_video, []

    def interrupt_third_call(worker, video):
        calls.append(video)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return score_video(worker, video)

    monkeypatch.setattr(DeviceWorker, "score_video", interrupt_third_call)
    with pytest.raises(KeyboardInterrupt):
        evaluate("steady", cache_directory=None)
    assert evaluate("steady", cache_directory=None).scored_count == 4


def test_missing_unreadable_and_short_videos_are_counted_and_named(caplog):
    Path("steady/shape 0-0.mp4").unlink()
    Path("steady/shape 1-0.mp4").write_text("not a video")
    write_shape_video(Path("steady/shape 2-0.mp4"), 2, seconds=0.5)
    result = evaluate()
    assert [(each.model, each.name, each.problem) for each in result.evaluation.unscored] == [
        ("steady", f"shape {index}-0.mp4", problem)
        for index, problem in enumerate(("missing", "failed", "too_short"))
    ]
    row = result.evaluation.sections[0].get_row("steady")
    assert (row.video_count, row.unscored_count, row.cells["reward"].video_count) == (6, 3, 3)
    for text in (caplog.text, Path("output/table.md").read_text(), Path("output/videos.csv").read_text()):
        assert all(f"shape {index}-0.mp4" in text for index in range(3))


def test_other_formats_are_resampled_equally_here_and_for_a_server(server):
    write_shape_video(Path("small/0.mp4"), 0, mutates=True)
    write_shape_video(Path("large/0.mp4"), 0, mutates=True, seconds=4, fps=8, side=96)
    local, remote = (evaluate(["small", "large"], seconds=[2, 4, 9], server=url) for url in (None, server))
    assert [section.title for section in local.evaluation.sections] == [
        "2 s videos, compared at 2.25 s (9 frames at 4 fps), 64x64",
        "4 s videos, compared at 4.12 s (33 frames at 8 fps), 96x96",
        "9 s videos: none",
    ]
    small, large = local.videos[:2]
    assert (large.prompt, large.score.duration_seconds, large.score.sampled_fps) == ("shape 0", 2.25, 4)
    assert large.score.events[0].seconds == small.score.events[0].seconds
    assert remote.scored_count == 3 and remote.evaluation == local.evaluation


def test_saved_scores_stand_for_a_model_and_must_match_the_others():
    expected = evaluate()
    saved = evaluate(["output/scores/faulty.jsonl", "steady"], "second")
    assert get_rows(saved) == get_rows(expected)
    assert saved.videos[0].details == expected.videos[0].details
    trimmed = evaluate(["output/scores/faulty.jsonl", "steady"], "second", seconds=1)
    assert {each.problem for each in trimmed.evaluation.unscored} == {"mismatched"}
    with pytest.raises(dynsc.DynscError, match="different presets"):
        evaluate(["output/scores/faulty.jsonl", "steady"], "second", classes="shape")


def test_subdirectories_give_lengths_and_scenarios():
    for name in ("a/2s/cars/x.mp4", "a/2s/dogs/x.mp4", "a/3s/cars/x.mp4", "b/2s/cars/x.mp4"):
        write_shape_video(Path(name), 0, seconds=int(name[2]))
    result = evaluate(["a", "b"])
    assert [(each.seconds, each.model, each.scenario, each.status) for each in result.videos] == [
        (2, "a", "cars", "scored"),
        (2, "a", "dogs", "scored"),
        (2, "b", "cars", "scored"),
        (2, "b", "dogs", "missing"),
        (3, "a", "cars", "scored"),
        (3, "b", "cars", "missing"),
    ]


def test_names_stay_text_in_csv_markdown_and_latex():
    evaluate({r"=a|b_\input{c}<i>": "steady"})
    assert read_csv_rows("table.csv")[0]["model"] == r"'=a|b_\input{c}<i>"
    assert r"| =a\|b\_\\input{c}\<i\> |" in Path("output/table.md").read_text()
    latex = Path("output/table.tex").read_text()
    assert (
        r"=a\textbar{}b\_\textbackslash{}input\{c\}\textless{}i\textgreater{}" in latex
        and r"\input" not in latex
    )


def test_default_names_are_the_shortest_unique_path_suffixes():
    for name in ("x/videos", "y/videos", "a=b"):
        Path(name).mkdir(parents=True)
    sources = parse_models(
        ["x/videos", "y/videos", "a=b", "mine=steady", "first/scores/faulty.jsonl", "x:base"]
    )
    assert [each.name for each in sources] == ["x/videos", "y/videos", "a=b", "mine", "faulty", "x:base"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"models": []}, "at least one model"),
        ({"models": ["steady", "steady"]}, "2 models have the name 'steady'"),
        ({"models": ["gone"]}, "'gone' is not a directory of videos"),
        ({"models": ["steady/shape 0-0.mp4"]}, "is one video"),
        ({"models": ["prompts.csv"]}, "line 1: expected a score"),
        ({"models": ["steady:base"]}, "not a run directory"),
        ({"baseline": "other"}, "one of faulty, steady"),
        ({"seconds": [5, -1]}, "--seconds must be a positive number"),
        ({"measures": "sharpness"}, "no 'sharpness'"),
        ({"preset": "dter"}, "no preset 'dter'"),
        ({"directory": "steady/output"}, "inside the input"),
        ({"directory": "."}, "holds other files"),
        ({"models": ["first/scores/steady.jsonl"], "directory": "first"}, "would be replaced"),
    ],
)
def test_invalid_arguments_are_refused_before_anything_is_written(arguments, cause):
    before = snapshot_directory(Path())
    with pytest.raises(dynsc.DynscError, match=cause):
        evaluate(**arguments)
    assert snapshot_directory(Path()) == before and not Path("output").exists()


def test_concurrent_evaluation_in_one_directory_is_refused():
    with (
        FileLock("first/.dynsc-evaluation/lock"),
        pytest.raises(dynsc.DynscError, match="another dynsc evaluate"),
    ):
        evaluate(directory="first")


@pytest.mark.slow
def test_one_process_per_device_gives_the_same_table():
    result = evaluate(device="cpu,cpu", cache_directory=None)
    assert result.scored_count == 12 and result.evaluation == evaluate().evaluation


@pytest.mark.slow
def test_generators_get_the_same_prompts_and_seeds_and_only_missing_videos_are_generated():
    models, options = (
        ["demo", "builtin:shapes"],
        {"seconds": [1, 2], "limit": 2, "preset": None, "prompt_file": None},
    )
    result = evaluate(models, **options)
    assert (result.generated_count, result.evaluation.preset) == (8, PRESETS["shapes"].fingerprint)
    assert [each.video_format.frame_count for each in result.evaluation.sections] == [5, 9]
    assert result.evaluation.sections[1].get_row("builtin:shapes").cells["reward"].difference.mean == 0
    Path("output/videos/demo/2s/videos/0001.mp4").unlink()
    [missing] = evaluate("output/videos/demo", "second").evaluation.unscored
    assert (missing.name, missing.seconds, missing.problem) == ("0001.mp4", 2, "missing")
    assert evaluate(models, **options).generated_count == 1


@pytest.mark.slow
def test_whole_frame_measures_and_fvd_are_tabulated_and_cached(tmp_path):
    for path in (*Path("faulty").glob("*[3-5]-0.mp4"), *Path("steady").glob("*[3-5]-0.mp4")):
        path.unlink()
    options = {
        "reference": "steady",
        "whole_frame_models": create_tiny_whole_frame_models(tmp_path / "networks"),
    }
    result = evaluate(measures="all", **options)
    faulty, steady = (result.evaluation.sections[0].get_row(model).cells for model in MODELS)
    assert all(steady.values()) and len(steady) == 12 + 6 + 2
    assert steady["subject_consistency"].mean > faulty["subject_consistency"].mean
    assert faulty["fvd"].mean > 100 * abs(steady["fvd"].mean)
    assert (
        "prompt_alignment"
        in json.loads(Path("output/scores/steady.jsonl").read_text().splitlines()[0])["measures"]
    )
    assert (result.measured_count, evaluate(measures="all", **options).measured_count) == (6, 0)
