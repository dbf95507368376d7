"""The shipped scrape configuration, alert rules and Grafana queries, on a real Prometheus."""

import json
import re
import subprocess
import threading
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

import httpx
import pytest
import torch
import yaml

from dynsc import RewardClient
from dynsc.exchange.artifacts import ArtifactStore
from dynsc.exchange.redis.exchange import RedisExchange
from dynsc.metrics import gain
from dynsc.runs.directory import RunDirectory
from dynsc.runs.generator_cache import GeneratorCache
from dynsc.utils.services import serve_metrics
from dynsc_console.dashboard import app as dashboard
from dynsc_reward_server.app import create_app
from dynsc_reward_server.http_server import serve_in_background
from dynsc_rollout_workers.consumer import TaskConsumer
from dynsc_rollout_workers.metrics import WorkerMetrics
from dynsc_rollout_workers.worker import RolloutWorker
from dynsc_trainer.monitoring.options import MonitoringOptions
from dynsc_trainer.runner import run_stages
from tests.support.redis import RedisServer
from tests.support.run_directories import start_run, write_status
from tests.support.runs import load_short_demo, read_log_rows
from tests.support.waiting import find_free_port, require_program, wait_until

pytestmark = pytest.mark.slow

MONITORING_DIRECTORY = Path(__file__).parents[2] / "docker" / "monitoring"
ALERTS = {
    rule["alert"]: rule
    for rule in yaml.safe_load((MONITORING_DIRECTORY / "alerts.yaml").read_text())["groups"][0]["rules"]
}
PANELS = json.loads((MONITORING_DIRECTORY / "grafana/dashboards/dynsc.json").read_text())["panels"]
TOKEN, CPU = "secret", torch.device("cpu")


@contextmanager
def run_prometheus(directory, ports):
    """The shipped configuration, with its targets moved to these loopback ports and its waits cut short."""
    config = yaml.safe_load(
        (MONITORING_DIRECTORY / "prometheus.yaml").read_text().replace("/run/secrets", str(directory))
    )
    config["global"] = dict.fromkeys(config["global"], "1s")
    for job in config["scrape_configs"]:
        job.pop("dns_sd_configs", None)
        job["static_configs"] = [{"targets": [f"127.0.0.1:{ports[job['job_name']]}"]}]
    directory.mkdir()
    (directory / "token").write_text(TOKEN)
    (directory / "prometheus.yaml").write_text(yaml.safe_dump(config))
    (directory / "alerts.yaml").write_text(
        re.sub(r"for: \w+", "for: 0s", (MONITORING_DIRECTORY / "alerts.yaml").read_text())
    )
    address = f"127.0.0.1:{find_free_port()}"
    options = [f"--web.listen-address={address}", "--config.file=prometheus.yaml", "--storage.tsdb.path=data"]

    def run_query(expression):
        assert process.poll() is None, "prometheus stopped"
        with suppress(httpx.TransportError):
            response = client.get(f"http://{address}/api/v1/query", params={"query": expression})
            if response.status_code != 503:
                return [
                    each
                    for each in response.raise_for_status().json()["data"]["result"]
                    if each["value"][1] != "NaN"
                ]
        return []

    with (
        httpx.Client(trust_env=False) as client,
        subprocess.Popen(
            [require_program("prometheus"), *options, "--log.level=warn"], cwd=directory
        ) as process,
    ):
        try:
            yield lambda expression: wait_until(lambda: run_query(expression), pause=0.2)
        finally:
            process.kill()


def test_every_query_returns_data_during_a_run(tmp_path, shapes, monkeypatch):
    monkeypatch.setattr(gain, "GUARD_BAND", 9)  # six videos keep the real guards only by luck
    monkeypatch.setattr(gain, "NO_SUBJECTS_RISE", 1)
    run, metrics, query_results = RunDirectory(tmp_path / "runs" / "demo"), WorkerMetrics(), {}
    write_status(start_run(tmp_path / "runs" / "killed"), ago=600)
    with ExitStack() as stack:
        redis_server = stack.enter_context(RedisServer())
        server = stack.enter_context(serve_in_background(create_app(shapes, TOKEN)))
        dashboard_url = stack.enter_context(
            serve_in_background(dashboard.create_app([run.root.parent], TOKEN))
        )
        ports = {"trainer": find_free_port(), "worker": find_free_port()}
        stack.enter_context(serve_metrics(metrics.registry, "127.0.0.1", ports["worker"]))
        ports |= {"reward": httpx.URL(server).port, "dashboard": httpx.URL(dashboard_url).port}
        wait_for_query = stack.enter_context(run_prometheus(tmp_path / "prometheus", ports))
        worker = RolloutWorker(
            GeneratorCache(CPU, run),
            ArtifactStore(run.artifacts),
            stack.enter_context(RewardClient(server, TOKEN)),
        )
        consumer = TaskConsumer(redis_server.url, run, metrics)
        worker_thread = threading.Thread(
            target=consumer.consume_tasks, args=(lambda: nullcontext(worker.start_task),), daemon=True
        )
        worker_thread.start()

        def check_queries(update_count, status):
            if update_count == 1:
                wait_for_query("sum(up) == 4 and on () dynsc_videos_total")
            if status == "writing the report":
                queries = [target["expr"] for panel in PANELS for target in panel["targets"]]
                queries += [re.sub(r" (==|>|<) [\d.]+", "", rule["expr"]) for rule in ALERTS.values()]
                query_results.update(
                    {each: wait_for_query(each.replace("$__rate_interval", "10m")) for each in queries}
                )
                wait_for_query(f"dynsc_trainer_reward == {read_log_rows(run)[-1]['reward']}")
                wait_for_query(
                    'dynsc_trainer_workers == 1 and on () dynsc_trainer_reward_servers{state="ready"} == 1'
                )
                wait_for_query('dynsc_run_state{run="demo", state="running"} == 1')
                wait_for_query('ALERTS{alertname="RunDown", alertstate="firing", run="killed", state="dead"}')

        monitoring = MonitoringOptions(metrics_port=ports["trainer"], server=server)
        run_stages(
            load_short_demo("updates=2"),
            run,
            GeneratorCache(CPU, run),
            lambda: RedisExchange(redis_server.url, run),
            check_queries,
            monitoring=monitoring,
        )
        worker_thread.join()
    assert len(query_results) > len(PANELS) + len(ALERTS)


ALERT_SERIES = {
    "RunDown": ('dynsc_run_state{run="a", state="failed"}', "0x20 1x20"),
    "RunStalled": ('dynsc_run_state{run="a", state="stalled"}', "0x20 1x20"),
    "DashboardDown": ('up{job="dashboard"}', "1x20 0x20"),
    "RewardServerDown": ('dynsc_trainer_reward_servers{state="down"}', "0x20 1x20"),
    "RewardServerFull": ('dynsc_trainer_reward_servers{state="full"}', "0x20 1x20"),
    "WorkerTasksFail": ('dynsc_worker_tasks_total{outcome="failed"}', "0x30 1x10"),
    "ScoresFail": ("dynsc_trainer_failed", "0.01x20 0.5x20"),
    "UpdatesSkipped": ("dynsc_trainer_skipped_updates_total", "0x20 1x20"),
    "GainNotValid": ("dynsc_trainer_gain_valid", "1x20 0x20"),
    "GuardFarOff": ('dynsc_trainer_drift{guard="motion"}', "-0.05x20 -0.5x20"),
}


@pytest.mark.parametrize("alert", ALERTS)
def test_each_alert_fires_only_after_its_condition_holds(alert, tmp_path):
    series = [ALERT_SERIES[alert], ('dynsc_run_silent_seconds{run="a"}', "5x41")]
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    case = {
        "input_series": [{"series": name, "values": values} for name, values in series],
        "promql_expr_test": [
            {"expr": firing, "eval_time": "19m", "exp_samples": []},
            {
                "expr": firing,
                "eval_time": "40m",
                "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}],
            },
        ],
    }
    test_file = tmp_path / "test.yaml"
    test_file.write_text(
        yaml.safe_dump(
            {"rule_files": [str(MONITORING_DIRECTORY / "alerts.yaml")], "tests": [case | {"interval": "1m"}]}
        )
    )
    subprocess.run([require_program("promtool"), "test", "rules", test_file], check=True)


def test_scrape_configuration_is_valid_as_shipped():
    subprocess.run(
        [
            require_program("promtool"),
            "check",
            "config",
            "--syntax-only",
            MONITORING_DIRECTORY / "prometheus.yaml",
        ],
        check=True,
    )
