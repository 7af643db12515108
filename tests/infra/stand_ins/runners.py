"""Reads a job out of one of the pipelines in infra/ci, and runs its shell steps in a new container."""

import dataclasses
import re
import shutil
import string
import tempfile
from pathlib import Path

import yaml

from tests.infra.stand_ins.containers import Container
from tests.support import ROOT


@dataclasses.dataclass
class Job:
    script: list[str]
    environment: dict[str, str]
    artifacts: list[str]
    # This is the folder in which the runner keeps the files of `cached` between jobs.
    cache_key: str = ""
    cached: tuple[str, ...] = ()

    def run(self, host, image, repository):
        """Run the job in a new checkout, which belongs to root and is open to all, and return that folder."""
        checkout = Path(tempfile.mkdtemp(dir=host.folder))
        shutil.copytree(repository, checkout, dirs_exist_ok=True)
        cache = host.folder / "runner-cache" / self.cache_key
        cache.mkdir(parents=True, exist_ok=True)
        for name in [name for name in self.cached if (cache / name).exists()]:
            shutil.copy(cache / name, checkout)
        for path in [checkout, *checkout.rglob("*")]:
            path.chmod(0o777 if path.is_dir() else 0o666)
        image = dataclasses.replace(image, folder="/builds")
        runner = Container(host, "runner", image, self.environment, ["outside"], volumes={"/builds": checkout})
        self.output = runner.start(["bash", "-eo", "pipefail", "-c", "\n".join(self.script)]).output() + runner.log()
        assert [name for name in self.artifacts if not (checkout / name).exists()] == []
        for name in self.cached:
            shutil.copy(checkout / name, cache)
        return checkout


def _evaluate(expression, contexts):
    """Evaluate one of GitHub's expressions. Its `&&` and `||` return an operand, as Python's `and` and `or` do."""
    python = re.sub(r"\b(?:github|secrets|vars)\.\w+", lambda name: repr(contexts.get(name[0], "")), expression)
    return eval(python.removeprefix("${{").removesuffix("}}").replace("&&", "and").replace("||", "or"))


def github_job(event, variables, secrets):
    workflow = yaml.safe_load((ROOT / "infra/ci/github-actions.yml").read_text())
    contexts = {"github.event_name": event} | {f"vars.{name}": value for name, value in variables.items()}
    contexts |= {f"secrets.{name}": value for name, value in secrets.items()}
    (job,) = [job for job in workflow["jobs"].values() if _evaluate(job["if"], contexts)]
    steps = job["steps"]
    script = [step["run"] + " || true" * step.get("continue-on-error", False) for step in steps if "run" in step]
    environment = {name: _evaluate(value, contexts) for name, value in (workflow.get("env", {}) | job["env"]).items()}
    (upload,) = [step for step in steps if "upload-artifact" in step.get("uses", "")]
    # The image already has what the job installs, and the container can reach no registry.
    return Job(script, environment | {"PIP_NO_INDEX": "1"}, upload["with"]["path"].split())


def gitlab_job(variables):
    pipeline = yaml.safe_load((ROOT / "infra/ci/gitlab-ci.yml").read_text())

    def expand(text):
        return string.Template(text).safe_substitute(variables)

    def applies(rule):
        left, right = expand(rule["if"]).replace('"', "").split(" == ")
        return left == right

    jobs = [pipeline[job["extends"]] | job for name, job in pipeline.items() if not name.startswith(".")]
    (job,) = [job for job in jobs if any(map(applies, job["rules"]))]
    environment = variables | {name: expand(value) for name, value in job["variables"].items()}
    artifacts = [*job["artifacts"]["paths"], job["artifacts"]["reports"]["junit"]]
    cache = expand(job["cache"]["key"]), tuple(job["cache"]["paths"])
    return Job([*job["before_script"], *job["script"]], environment, artifacts, *cache)
