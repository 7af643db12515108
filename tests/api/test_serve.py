"""The life of `farm serve` and of its Ray."""

import contextlib
import re
import signal
from pathlib import Path

import psutil
import pytest

import farm
from tests.support import need_program, scale_by, wait_until


def submit(server, count):
    client = farm.Client(server.url)
    return client, client.submit([{"name": f"k{n}", "source": scale_by(n)} for n in range(count)], "sm_80, gfx942")


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def test_the_server_talks_only_to_loopback(start_server, tmp_path):
    need_program("strace")
    log = tmp_path / "calls"
    server = start_server(
        "strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmsg,sendmmsg,bind", "-o", log
    )
    client, job = submit(server, 1)
    assert client.wait(job).state == "succeeded"
    server.close()
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', log.read_text()))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_in_mid_build_leaves_nothing_behind_and_a_restart_finishes_the_job(start_server, how):
    server = start_server()
    client, job = submit(server, 80)
    wait_until(lambda: client.job(job).compiled)
    family, folder = server.family(), Path(server.named("ray_driver")[0].cwd())
    assert server.named("raylet")
    server.own.send_signal(how)
    if how == signal.SIGKILL:
        wait_until(lambda: not any(map(is_alive, family)))
    else:
        assert server.process.wait(60) == 0
        assert [process for process in family if is_alive(process)] == []
    assert not folder.exists()
    if how != signal.SIGINT:
        assert farm.Client(start_server().url).wait(job).compiled == 160


def test_a_job_survives_the_loss_of_an_actor_and_of_the_driver(start_server):
    server = start_server()
    client, job = submit(server, 150)
    first_family = server.named("ray")
    before = wait_until(lambda: client.job(job).compiled)
    server.named("ray::CompileActor")[0].kill()
    wait_until(lambda: client.job(job).compiled > before + 20)
    server.named("ray_driver")[0].kill()
    status = client.wait(job)
    assert (status.state, status.compiled) == ("succeeded", 300)
    wait_until(lambda: not any(map(is_alive, first_family)))
