"""The jobs of both pipelines in infra/ci, each in a new container of the image, against the farm of compose.yaml."""

import importlib.metadata
import subprocess

import pytest

import farm
from tests.infra.stand_ins.compose import Compose
from tests.infra.stand_ins.runners import github_job, gitlab_job
from tests.support import FARM, files_under, scale_by, write_project


def repository_with(folder, factors):
    write_project(folder, {f"k{factor}": scale_by(factor) for factor in factors})
    (folder / "farm-requirements.txt").write_text(f"kernel-farm=={importlib.metadata.version('kernel-farm')}\n")
    # `farm_command` might start the launcher that all tests share, and it must not stay on this test's host.
    subprocess.run([FARM, "build", "--write-lock"], cwd=folder, check=True)
    return folder


@pytest.mark.large
def test_only_main_fills_the_farm_and_every_job_passes_with_or_without_it(built_image, host, tmp_path, home):
    main, branch = repository_with(tmp_path / "main", [1]), repository_with(tmp_path / "branch", [1, 2])
    compose = Compose(host, built_image, {"worker": {"deploy": {"replicas": 1}}})
    read, submit = (
        compose.run("server", "farm", "token", "create", scope, "--scope", scope).output().strip()
        for scope in ("read", "submit")
    )
    compose.up()
    server = {"FARM_SERVER": compose.url(*compose.containers["server"])}
    on_main = {"FARM_READ_TOKEN": read, "FARM_SUBMIT_TOKEN": submit}
    push = {"CI_COMMIT_BRANCH": "main", "CI_DEFAULT_BRANCH": "main", "CI_COMMIT_REF_SLUG": "main"}
    merge_request = {"CI_PIPELINE_SOURCE": "merge_request_event", "CI_COMMIT_REF_SLUG": "branch"}
    gitlab_main = gitlab_job(server | on_main | push)
    gitlab_branch = gitlab_job(server | {"FARM_READ_TOKEN": read} | merge_request)

    def check(job, repository, summary):
        built = files_under(job.run(host, built_image, repository) / "out")
        assert summary in job.output
        return built

    built = check(github_job("push", server, on_main), main, "1 compiled")
    assert check(gitlab_main, main, "0 compiled") == built
    built = check(github_job("pull_request", server, {"FARM_READ_TOKEN": read}), branch, "1 compiled")
    assert check(gitlab_branch, branch, "1 compiled") == built
    assert "k2 for sm_80" in gitlab_branch.output, "`farm explain` failed, which the job hides"
    from_fork = github_job("pull_request", {}, {})
    assert check(from_fork, branch, "2 compiled") == built
    with farm.Client(server["FARM_SERVER"], read) as client:
        assert sum(job.compiled for job in client.jobs()) == 1

    # GitLab's cache stands in for the server.
    compose.stop("server")
    assert check(gitlab_branch, branch, "0 compiled") == built
    check(gitlab_main, main, "0 compiled")
    check(github_job("push", server, on_main), main, "1 compiled")
