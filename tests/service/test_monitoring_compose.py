"""`monitoring.yaml` merged with each compose file, as docker-compose reads them."""

import json
import os
from pathlib import Path

import pytest
import yaml

from tests.service.test_compose import COMPOSE_FILES, DOCKER, SECRETS, parse_command, run_compose_config

MONITORING_DIRECTORY = DOCKER / "monitoring"


def load_with_monitoring(compose_file, directory):
    merged_file = directory / "both.yaml"
    merged_file.write_text(
        json.dumps({"include": [{"path": [str(DOCKER / compose_file), str(DOCKER / "monitoring.yaml")]}]})
    )
    result = run_compose_config(str(merged_file), **SECRETS)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


@pytest.mark.parametrize("compose_file", COMPOSE_FILES)
def test_prometheus_finds_each_service_where_it_listens(compose_file, tmp_path, monkeypatch):
    project = load_with_monitoring(compose_file, tmp_path)
    services, scraped = project["services"], {}
    for job in yaml.safe_load((MONITORING_DIRECTORY / "prometheus.yaml").read_text())["scrape_configs"]:
        for each in job.get("static_configs", []):
            host, port = each["targets"][0].split(":")
            scraped[host] = int(port)
        scraped |= {each["names"][0]: each["port"] for each in job.get("dns_sd_configs", [])}
        if "authorization" in job:
            secret = Path(job["authorization"]["credentials_file"]).name
            assert project["secrets"][secret]["environment"] == "DYNSC_TOKEN"
    assert scraped.keys() >= services.keys() - {"redis", "prometheus", "grafana"}
    for name in scraped.keys() & services.keys():
        monkeypatch.setattr(
            os, "environ", {key: value for key, value in services[name]["environment"].items() if value}
        )
        options = parse_command(services[name]["command"])[1]
        kind = "metrics_" if name in ("trainer", "worker") else ""
        assert (options[f"{kind}host"], options[f"{kind}port"]) == ("0.0.0.0", scraped[name])


def test_added_services_are_private_and_their_files_exist(tmp_path):
    services = load_with_monitoring(COMPOSE_FILES[0], tmp_path)["services"]
    for name in ("dashboard", "prometheus", "grafana"):
        assert [port["host_ip"] for port in services[name]["ports"]] == ["127.0.0.1"]
        assert services[name]["cap_drop"] == ["ALL"] and services[name]["healthcheck"]["test"]
    for volume in services["prometheus"]["volumes"] + services["grafana"]["volumes"]:
        assert volume["type"] == "volume" or (Path(volume["source"]).exists() and volume["read_only"])
    assert any(each["source"] == "runs" and each["read_only"] for each in services["dashboard"]["volumes"])
    assert services["grafana"]["environment"]["GF_SECURITY_ADMIN_PASSWORD"] == SECRETS["DYNSC_TOKEN"]
    [source] = yaml.safe_load((MONITORING_DIRECTORY / "grafana/datasources/prometheus.yaml").read_text())[
        "datasources"
    ]
    panels = json.loads((MONITORING_DIRECTORY / "grafana/dashboards/dynsc.json").read_text())["panels"]
    assert {panel["datasource"]["uid"] for panel in panels} == {source["uid"]}
