"""The deployment files, checked without running them: by each format's validator, and against the product."""

import importlib.metadata
import re
import shlex
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import typer
import yaml

from api.cli.main import app
from farm.spec.settings import ServerSettings
from tests.infra.stand_ins import compose, kubernetes
from tests.infra.stand_ins.images import copy_context
from tests.support import ROOT, need_program

INFRA = ROOT / "infra"
IMAGE = f"kernel-farm:{importlib.metadata.version('kernel-farm')}"


def validate(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def settings_from(variables, monkeypatch):
    own = {name: value for name, value in variables.items() if name.startswith("FARM_")}
    assert {name.removeprefix("FARM_").lower() for name in own} <= ServerSettings.model_fields.keys()
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    return ServerSettings.read()


def test_the_dockerfile_passes_hadolint_and_its_context_holds_all_that_the_wheel_needs(tmp_path):
    validate(Path(sys.executable).with_name("hadolint"), INFRA / "Dockerfile")
    packaged = re.search(r"only-include = \[(.*)\]", (ROOT / "pyproject.toml").read_text())[1]
    needed = {*re.findall(r'"(.+?)"', packaged), "runtime", "pyproject.toml", "README.md"}
    copy_context(tmp_path / "context")
    assert {path.name for path in (tmp_path / "context").iterdir()} == needed


def test_compose_accepts_its_file_and_the_server_its_settings(tmp_path, monkeypatch):
    services = compose.resolve(tmp_path)
    settings_from(services["server"]["environment"], monkeypatch)
    assert [name for name, service in services.items() if service["image"] == IMAGE] == ["head", "server", "worker"]
    assert (tmp_path / ".env").stat().st_mode & 0o077 == 0


def test_the_kubernetes_objects_fit_their_schemas_and_each_other(monkeypatch):
    objects = kubernetes.render()
    ray = objects.pop("RayCluster")
    head, (workers,) = ray["spec"]["headGroupSpec"], ray["spec"]["workerGroupSpecs"]
    templates = [objects["Deployment"]["spec"]["template"], head["template"], workers["template"]]
    pods = [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **each} for each in templates[1:]]
    for described in (*objects.values(), *pods):
        kubernetes_validate.validate(described, "1.32", strict=True)
    server, *_ = containers = [container for each in templates for container in each["spec"]["containers"]]
    assert {container["image"] for container in containers} == {IMAGE}
    selectors = [
        objects["Service"]["spec"]["selector"],
        objects["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"],
    ]
    assert selectors == [templates[0]["metadata"]["labels"]] * 2
    settings = settings_from({each["name"]: each.get("value") for each in server["env"]}, monkeypatch)
    assert settings.ray == f"{ray['metadata']['name']}-head-svc:6379"
    assert settings.workers == workers["maxReplicas"] * int(workers["rayStartParams"]["num-cpus"])
    assert ray["spec"]["rayVersion"] == importlib.metadata.version("ray")


@pytest.mark.large
def test_rays_autoscaler_understands_the_cluster():
    """KubeRay's schema is in none of the packages that the tests install, but Ray has this reader of the object."""
    script = (
        "import sys, yaml; from ray.autoscaler._private.kuberay import autoscaling_config as reader;"
        "read = reader._derive_autoscaling_config_from_ray_cr(yaml.safe_load(sys.stdin));"
        "group = read['available_node_types']['compilers'];"
        "assert (group['min_workers'], read['max_workers'] * group['resources']['CPU']) == (1, 128), read"
    )
    ray = kubernetes.render()["RayCluster"]
    ray["metadata"]["namespace"] = "default"
    validate(sys.executable, "-c", script, input=yaml.safe_dump(ray))


def test_the_pipelines_pass_their_validators_and_shellcheck():
    shellcheck = need_program("shellcheck")
    validate(need_program("actionlint"), "-shellcheck", shellcheck, INFRA / "ci/github-actions.yml")
    gitlab = INFRA / "ci/gitlab-ci.yml"
    validate(sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.gitlab-ci", gitlab)
    jobs = yaml.safe_load(gitlab.read_text()).values()
    lines = [line for job in jobs for part in ("before_script", "script") for line in job.get(part, ())]
    validate(shellcheck, "--shell=sh", "-", input="\n".join(lines))


@pytest.mark.parametrize(
    ("name", "for_pulls"), [("github-actions.yml", "pull-request"), ("gitlab-ci.yml", "merge-request")]
)
def test_a_pipeline_fits_the_commands_and_lets_pull_requests_only_read(name, for_pulls):
    text = (INFRA / "ci" / name).read_text()
    lines = re.findall(r" farm ((?:build|explain|cache)[^|;\n]*)", text)
    assert len(lines) >= 3
    for line in lines:
        command, words = typer.main.get_command(app), shlex.split(line)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        command.make_context("farm", words)
    document = yaml.safe_load(text)
    job = str(document.get("jobs", document)[for_pulls])
    assert ("FARM_READ_TOKEN" in job, "--read-only" in job, "SUBMIT" in job) == (True, True, False)
