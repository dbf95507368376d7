"""The dashboard's routes and access control."""

import io
import json
import shutil
import subprocess
import sys

import av
import httpx
import pytest
import yaml
from fastapi.testclient import TestClient

from dynsc_console.dashboard.app import EVENTS_DIFFER_HEADER, create_app
from dynsc_console.dashboard.run_index import RunIndex
from tests.support.run_directories import (
    create_comparison,
    finish_run,
    start_run,
    store_rollout_preview,
    store_samples,
    write_log_rows,
)
from tests.support.runs import snapshot_directory

VIDEO_QUERY = {"run": "done", "stage": "nft-5s", "index": 0, "side": "base"}


@pytest.fixture
def run(tmp_path, shapes):
    run = start_run(tmp_path / "runs" / "done")
    write_log_rows(run, 1, 60, {20: create_comparison(0.9, motion=0.01), 40: create_comparison()})
    finish_run(run, create_comparison(), update=40)
    store_samples(run, shapes, ["a red ball"])
    return run


def create_client(run, **options):
    return TestClient(create_app([run.root.parent], **options), "http://127.0.0.1:8080")


def test_routes_respond_without_writing_to_the_run(run):
    client, before = create_client(run), snapshot_directory(run.root)
    for path in ("/", "/run", "/compare", "/data/charts", "/data/pairs", "/metrics", "/plotly/plotly.min.js"):
        assert client.get(path, params=VIDEO_QUERY).status_code == 200, path
    plain, annotated = (
        client.get("/data/video", params=VIDEO_QUERY | {"tracks": tracks}) for tracks in (False, True)
    )
    assert plain.content != annotated.content and EVENTS_DIFFER_HEADER not in annotated.headers
    with av.open(io.BytesIO(annotated.content)) as container:
        assert (container.streams.video[0].cctx.pix_fmt, container.streams.video[0].frames) == ("yuv420p", 21)
    assert snapshot_directory(run.root) == before


def test_charts_mark_invalid_evaluations_and_accept_a_range(run):
    def get_series(**update_range):
        response = create_client(run).get("/data/charts", params={"run": "done"} | update_range).json()
        return {chart["title"]: chart["series"] for chart in response["charts"]}

    series_by_title = get_series()
    evaluation, report = series_by_title["Gain"]
    assert (evaluation["y"], evaluation["valid"], report["x"]) == ([0.9, 0.3], [False, True], [40])
    assert (series_by_title["Motion"][1]["valid"], series_by_title["Size"][1]["valid"]) == (
        [False, True],
        [True, True],
    )
    assert get_series(first=9.2, last=12)["Training reward"][0]["x"] == [10, 11, 12]


def test_only_loopback_hosts_are_served_without_a_token(run):
    client = create_client(run)
    hosts = ("localhost:1", "[::1]:8080", "LOCALHOST", "example.test", "127.0.0.1.example.test:8080", "[", "")
    assert [client.get("/", headers={"Host": host}).status_code for host in hosts] == [200] * 3 + [403] * 4
    for site, destination, code in (
        ("cross-site", "video", 403),
        ("same-site", "empty", 403),
        ("cross-site", "document", 200),
    ):
        assert (
            client.get("/", headers={"Sec-Fetch-Site": site, "Sec-Fetch-Dest": destination}).status_code
            == code
        )


def test_token_is_required_when_set(run):
    client = create_client(run, token="secret")
    for path in ("/", "/run", "/data/video", "/metrics", "/static/live.js"):
        response = client.get(path, params=VIDEO_QUERY, auth=("me", "wrong"))
        assert response.status_code == 401 and response.headers["WWW-Authenticate"].startswith("Basic")
    assert client.get("/", auth=("me", "secret"), headers={"Host": "trainer.test"}).status_code == 200
    assert client.get("/metrics", headers={"Authorization": "Bearer secret"}).status_code == 200
    assert client.get("/health").json() == {"status": "ok"}


def test_paths_outside_the_run_directory_are_rejected(run, tmp_path):
    outside, client = shutil.copytree(run.root, tmp_path / "outside"), create_client(run)
    for changes in (
        {"run": "../outside"},
        {"run": str(outside)},
        {"stage": "../../../outside"},
        {"index": -1},
    ):
        assert client.get("/data/video", params=VIDEO_QUERY | changes).status_code == 404
    assert client.get("/static/%2e%2e/app.py").status_code == 404

    pair = json.loads(run.sample_scores.read_text())
    (run.base_samples / "link.mp4").symlink_to(outside / "samples/base/0000.mp4")
    names = ["../../../../outside/samples/base/0000.mp4", str(outside / "samples/base/0000.mp4"), "link.mp4"]
    run.sample_scores.write_text("".join(json.dumps(pair | {"video": name}) + "\n" for name in names))
    for index in range(len(names)):
        assert "resolves outside" in client.get("/data/video", params=VIDEO_QUERY | {"index": index}).text
    for path in (run.sample_scores, run.metrics, run.summary, run.config):
        path.unlink()
        path.symlink_to(outside / path.relative_to(run.root))
        assert f"{path.name} resolves outside" in client.get("/data/pairs", params=VIDEO_QUERY).text


def test_preset_file_is_opened_only_if_the_command_names_it(run, shapes, tmp_path):
    preset, query = tmp_path / "mine.json", VIDEO_QUERY | {"tracks": True}
    preset.write_text(shapes.preset.model_copy(update={"tiny": 0.5}).model_dump_json())
    run.config.write_text(run.config.read_text().replace("preset: shapes", f"preset: {preset}"))
    assert f"--preset {preset}" in create_client(run).get("/data/video", params=query).text
    assert (
        EVENTS_DIFFER_HEADER
        in create_client(run, preset=str(preset)).get("/data/video", params=query).headers
    )


def test_tracks_use_the_runs_classes_and_never_load_its_functions(run):
    config, query = yaml.safe_load(run.config.read_text()), VIDEO_QUERY | {"tracks": True}
    config["scorer"] = {"functions": {"custom": "missing_module:score"}}
    config["stages"][0]["reward"]["terms"] = {"custom": 1.0}
    run.config.write_text(yaml.safe_dump(config))
    response = create_client(run).get("/data/video", params=query)
    assert response.status_code == 200, response.text
    config["scorer"]["classes"] = ["zebra"]
    run.config.write_text(yaml.safe_dump(config))
    assert "'zebra'" in create_client(run).get("/data/video", params=query).text


def test_rollout_previews_are_drawn_without_a_scorer_and_stay_inside_the_run(run, shapes, tmp_path):
    store_rollout_preview(run, shapes, 1, "a ball")
    run.config.write_text(run.config.read_text().replace("preset: shapes", "preset: missing.json"))
    client = create_client(run)
    [pair] = client.get("/data/rollouts", params={"run": "done"}).json()
    query = pair["videos"][1]["query"] | {"run": "done", "tracks": True}
    assert client.get("/data/rollout-video", params=query).headers["Content-Type"] == "video/mp4"
    assert client.get("/data/rollout-video", params=query | {"update": 2}).status_code == 404
    run.previews.symlink_to(run.previews.rename(tmp_path / "outside"))
    for path in ("/data/rollouts", "/data/rollout-video"):
        assert "resolves outside" in client.get(path, params=query).text


def test_damaged_run_is_named_and_hides_no_other(run):
    start_run(run.root.parent / "newer").summary.write_text('{"format": 99}')
    start_run(run.root.parent / "torn").summary.write_text("{")
    text = create_client(run).get("/").text
    assert all(part in text for part in ("Valid: +30.0%", "has format 99", "torn/summary.json is damaged"))


def test_run_index_finds_runs_and_gives_unique_names(tmp_path):
    for path in ("a/runs/seed10", "a/runs/seed9", "a/runs/sweep/one", "b/runs/seed9", "elsewhere"):
        start_run(tmp_path / path)
    (tmp_path / "a/runs/linked").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "a/runs/loop").symlink_to(tmp_path)
    assert RunIndex([tmp_path / "a/runs"]).list_names() == ["linked", "seed9", "seed10", "sweep/one"]
    same_name_paths = [tmp_path / "a/runs/seed9", tmp_path / "b/runs/seed9"]
    assert RunIndex(same_name_paths).list_names() == list(map(str, same_name_paths))


def test_command_rejects_a_missing_directory_and_a_public_host_without_token(dynsc):
    assert "nowhere is not a directory" in dynsc("dashboard", "nowhere").err
    assert "set DYNSC_TOKEN" in dynsc("dashboard", ".", "--host", "0.0.0.0").err


@pytest.mark.slow
def test_command_serves_a_run_without_torch(run):
    program = "import sys; sys.modules['torch'] = None; from dynsc_console.cli import main; main()"
    command = [sys.executable, "-c", program, "dashboard", run.root, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            with httpx.Client(base_url=url, trust_env=False, follow_redirects=True, timeout=None) as client:
                assert "Is the gain valid?" in client.get("/").text
                assert client.get("/data/video", params=VIDEO_QUERY).headers["Content-Type"] == "video/mp4"
        finally:
            server.terminate()
