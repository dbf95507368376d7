"""The compose files, as docker-compose itself reads them. No Docker engine is needed."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
import typer
from torch.distributed.run import parse_args
from typer.testing import CliRunner

import dynsc_configs
import dynsc_console.cli
import dynsc_trainer.__main__
from dynsc import DynscError
from dynsc.api.scoring import ScorerOptions
from dynsc.runs.recipes import load_recipe
from dynsc.runs.summary import RunSummary
from dynsc.utils.devices import claim_least_used
from dynsc_trainer.distributed import select_rank_device
from tests.support.runs import SHORT
from tests.support.waiting import TIMEOUT_SECONDS, find_free_port, require_program, wait_until

DOCKER = Path(__file__).parents[2] / "docker"
COMPOSE_FILES = ["compose.yaml", "gpu-1.yaml", "gpu-8-colocated.yaml", "gpu-8-separate.yaml"]
SECRETS = {"DYNSC_REDIS_PASSWORD": "p@ss/word #1", "DYNSC_TOKEN": "token"}


def run_compose_config(compose_file, **variables):
    command = [require_program("docker-compose"), "--env-file", ".env.example", "--file", compose_file]
    return subprocess.run(
        [*command, "config", "--format", "json"], cwd=DOCKER, env=variables, capture_output=True, text=True
    )


def load_services(compose_file, **variables):
    result = run_compose_config(compose_file, **SECRETS, **variables)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)["services"]


def parse_command(command):
    """Return the rank count, and the options as dynsc's command line parses them."""
    ranks, module, arguments = 1, "dynsc_console", command[1:]
    if command[0] == "torchrun":
        launch = parse_args(arguments)
        ranks, module, arguments = (
            int(launch.nproc_per_node),
            launch.training_script,
            launch.training_script_args,
        )
    elif command[0] == "python":
        _, module, *arguments = arguments
    if module == "dynsc_trainer":
        program = typer.main.get_command(dynsc_trainer.__main__.app)
    else:
        program = typer.main.get_command(dynsc_console.cli.app).commands[arguments.pop(0)]
    return ranks, program.make_context(module, arguments).params


def get_rank_devices(service):
    ranks, options = parse_command(service["command"])
    return [select_rank_device(options["device"], rank, ranks) for rank in range(ranks)]


@pytest.mark.parametrize("compose_file", COMPOSE_FILES)
def test_every_service_is_checked_restarted_unprivileged_and_private(compose_file):
    for name, service in load_services(compose_file).items():
        assert service["healthcheck"]["test"]
        assert service["restart"].startswith("on-failure") == (name in ("trainer", "worker"))
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert service.get("user") == ("redis" if name == "redis" else None)
        assert ("nvidia" in str(service.get("deploy"))) == (
            compose_file.startswith("gpu") and name != "redis"
        )
    assert re.findall(r"^USER (.*)", (DOCKER / "Dockerfile").read_text(), re.MULTILINE) == ["1000"]


@pytest.mark.parametrize("compose_file", ["compose.yaml", "gpu-8-separate.yaml"])
@pytest.mark.parametrize("given", SECRETS)
def test_secrets_have_no_default(compose_file, given):
    [missing] = SECRETS.keys() - {given}
    result = run_compose_config(compose_file, **{given: "set"})
    assert result.returncode != 0 and missing in result.stderr


def test_single_container_layouts_give_each_rank_its_own_gpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert get_rank_devices(load_services("gpu-1.yaml")["trainer"]) == ["cuda:0"]
    assert get_rank_devices(load_services("gpu-8-colocated.yaml")["trainer"]) == [
        f"cuda:{n}" for n in range(8)
    ]


def test_separate_layout_has_one_process_per_gpu_and_lag_one(tmp_path, monkeypatch):
    monkeypatch.setenv("DYNSC_DEVICE_LOCKS", str(tmp_path))
    services = load_services("gpu-8-separate.yaml", OVERRIDES="seed=1")
    devices = get_rank_devices(services["trainer"])
    with ExitStack() as claims:
        for role in ("worker", "reward"):
            for name, value in services[role]["environment"].items():
                if name in ("DYNSC_REDIS", "DYNSC_SERVER"):
                    monkeypatch.setenv(name, value)
            volumes = {volume["target"]: volume["type"] for volume in services[role]["volumes"]}
            assert volumes[services[role]["environment"]["DYNSC_DEVICE_LOCKS"]] == "volume"
            listed = parse_command(services[role]["command"])[1]["device"].split(",")
            replicas = range(services[role]["deploy"]["replicas"])
            devices += [claims.enter_context(claim_least_used(listed, role)) for _ in replicas]
    assert devices == [f"cuda:{number}" for number in range(8)]
    options = parse_command(services["trainer"]["command"])[1]
    assert load_recipe(options["recipe"], options["overrides"]).stages[0].lag == 1


def get_served_preset(service, monkeypatch):
    """The name of the preset that the service's command loads."""

    def raise_preset(options):
        raise LookupError(options.preset)

    monkeypatch.setattr(ScorerOptions, "resolve_preset", raise_preset)
    with pytest.raises(LookupError) as loaded:
        CliRunner().invoke(dynsc_console.cli.app, service["command"][1:], catch_exceptions=False)
    return loaded.value.args[0]


@pytest.mark.parametrize("compose_file", COMPOSE_FILES)
@pytest.mark.parametrize("recipe_name", dynsc_configs.list_recipes())
@pytest.mark.slow
def test_every_layout_accepts_every_shipped_recipe(compose_file, recipe_name, tmp_path, monkeypatch):
    services = load_services(compose_file, RECIPE=recipe_name, FOOTAGE=str(tmp_path))
    options = parse_command(services["trainer"]["command"])[1]
    recipe = load_recipe(options["recipe"], options["overrides"] or ())
    [mount] = [each for each in services["trainer"]["volumes"] if each["source"] == str(tmp_path)]
    assert mount["read_only"]
    for stage in recipe.stages:
        if stage.kind == "sft" and not stage.data.startswith("builtin:"):
            assert Path("/inputs", stage.data).is_relative_to(mount["target"])
        if stage.kind == "nft" and compose_file == "gpu-8-separate.yaml":
            assert stage.lag == 1
    if "reward" in services:
        assert get_served_preset(services["reward"], monkeypatch) == (recipe.preset or "shapes")


@pytest.mark.parametrize("compose_file", ["compose.yaml", "gpu-8-separate.yaml"])
def test_reward_server_follows_a_preset_override(compose_file, monkeypatch):
    services = load_services(
        compose_file, RECIPE="wan-1.3b-curriculum", OVERRIDES="seed=1 stages.nft.preset=yolo"
    )
    assert get_served_preset(services["reward"], monkeypatch) == "yolo"


def test_footage_defaults_to_the_data_directory_of_the_inputs(tmp_path):
    for variables, inputs in (({}, DOCKER / "inputs"), ({"INPUTS": str(tmp_path)}, tmp_path)):
        mounts = {
            each["target"]: each["source"]
            for each in load_services("gpu-1.yaml", **variables)["trainer"]["volumes"]
        }
        assert (mounts["/inputs"], mounts["/inputs/data"]) == (str(inputs), str(inputs / "data"))
    assert (DOCKER / "inputs" / "data").is_dir()


@pytest.mark.parametrize(
    ("arguments", "cause"), [(["--recipe=demo", "--preset=detr"], "not both"), (["seed=1"], "need --recipe")]
)
def test_serve_rejects_conflicting_preset_arguments(arguments, cause):
    with pytest.raises(DynscError, match=cause):
        CliRunner().invoke(dynsc_console.cli.app, ["serve", *arguments], catch_exceptions=False)


class Container:
    """A service's own command and environment, with its hosts, ports and volumes moved to this machine."""

    def __init__(self, service, directory, ports):
        self._substitutions = {f"(?<=//){name}(?=:)": "127.0.0.1" for name in ("redis", "reward")}
        self._substitutions |= {r"0\.0\.0\.0": "127.0.0.1"} | {
            rf"\b{old}\b": str(new) for old, new in ports.items()
        }
        for volume in service.get("volumes", []):
            (volume_directory := directory / Path(volume["source"]).name).mkdir(exist_ok=True)
            self._substitutions[rf"(?<![\w/]){volume['target']}\b"] = str(volume_directory)
        environment = {
            name: self._localize_text(value) for name, value in service["environment"].items() if value
        }
        environment |= {name: os.environ[name] for name in ("HOME", "PYTHONPATH") if name in os.environ}
        environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        self._process_options, self._service = {"env": environment, "cwd": directory}, service
        self.process = subprocess.Popen(map(self._localize_text, service["command"]), **self._process_options)

    def _localize_text(self, text):
        for old, new in self._substitutions.items():
            text = re.sub(old, new, text)
        return text

    def is_healthy(self):
        assert self.process.poll() in (None, 0)
        kind, *test = map(self._localize_text, self._service["healthcheck"]["test"])
        check = subprocess.run(test, shell=kind == "CMD-SHELL", capture_output=True, **self._process_options)
        return check.returncode == 0

    def remove(self):
        self.process.kill()
        self.process.wait()


@pytest.mark.slow
def test_cpu_layout_finishes_as_local_processes(tmp_path):
    require_program("redis-server")
    overrides = " ".join(
        f"'{each}'" for each in [*SHORT, "updates=2", "stages.0.micro_batch=3", "stages.0.clip_seconds=2"]
    )
    services = load_services("compose.yaml", OVERRIDES=overrides, THREADS="1")
    ports, containers = {6379: find_free_port(), 8000: find_free_port()}, {}
    with ExitStack() as stack:
        for name in ("redis", "reward", "worker", "trainer"):
            assert services[name].get("depends_on", {}).keys() <= containers.keys()
            for _ in range(services[name].get("deploy", {}).get("replicas", 1)):
                container = Container(services[name], tmp_path, ports | {9100: find_free_port()})
                stack.callback(container.remove)
                containers.setdefault(name, []).append(container)
            for container in containers[name]:
                wait_until(container.is_healthy, pause=2)
        assert containers.keys() == services.keys() and len(containers["worker"]) == 2
        assert [
            each.process.wait(TIMEOUT_SECONDS) for each in containers["trainer"] + containers["worker"]
        ] == [0, 0, 0]
        assert httpx.get(f"http://127.0.0.1:{ports[8000]}/v1/preset", trust_env=False).status_code == 401
    assert RunSummary.read(tmp_path / "runs" / "demo" / "summary.json").updates == 2
