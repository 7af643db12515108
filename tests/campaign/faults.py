"""The kinds of fault, and the plan that a seed makes of them. To add a kind, write a function and a row of `KINDS`."""

import contextlib
import os
import random
import signal
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass

import psutil

from tests.support import FARM
from tests.support.server import is_alive

_LASTING_SHARE = 0.2
# Longer than a lease, and than a worker may be silent.
_LASTING_SECONDS = 12
_CLIENT_SECONDS = 600


@dataclass(frozen=True)
class Kind:
    name: str
    weight: int
    # What it takes in hand, so that no other fault does meanwhile. "node" stands for the fault's own.
    victim: str
    # The part of the farm that may fail because of it.
    part: str | None
    strike: Callable


@dataclass(frozen=True)
class Fault:
    number: int
    kind: Kind
    node: int
    seconds: float
    # It lasts until the farm has noticed. A frozen process that the farm can replace is then never thawed.
    is_lasting: bool
    seed: int

    @property
    def victim(self):
        return {"node": f"node {self.node}", "client": f"client {self.number}"}.get(self.kind.victim, self.kind.victim)

    def __str__(self):
        place = f" on {self.victim}" if self.kind.victim == "node" else ""
        return f"{self.kind.name}{place}, {'lasting' if self.is_lasting else f'{self.seconds:.1f} s'}"


class NoVictim(Exception):
    """What the fault strikes is not running at the moment, so it waits for a later turn."""


def _send(processes, number):
    struck = 0
    for process in filter(is_alive, processes):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
            struck += 1
    return struck


def _kill(find):
    def strike(run, fault):
        if not _send(find(run.site, fault), signal.SIGKILL):
            raise NoVictim
        run.note_struck(fault)
        time.sleep(0 if find in _REPLACEABLE else fault.seconds)
        if fault.is_lasting and find is _head:
            run.witness.await_alarm("workers")

    return strike


def _freeze(find):
    def strike(run, fault):
        if not _send(processes := find(run.site, fault), signal.SIGSTOP):
            raise NoVictim
        run.note_struck(fault)
        if fault.is_lasting and find in (_head, _driver):
            run.witness.await_alarm("workers", lambda: any(map(is_alive, processes)))
        elif not fault.is_lasting or find not in _REPLACEABLE:
            time.sleep(_LASTING_SECONDS if fault.is_lasting else fault.seconds)
        if not fault.is_lasting or find not in _REPLACEABLE:
            _send(processes, signal.SIGCONT)

    return strike


def _children(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += process.children()
    return found


def _worker(site, fault):
    return site.actors(fault.node)


def _fork_server(site, fault):
    return _children(_worker(site, fault))


def _compiler(site, fault):
    return _children(_fork_server(site, fault))


def _node(site, fault):
    return site.nodes[fault.node].family()


def _head(site, fault):
    return site.cluster.head.family()


def _driver(site, fault):
    return site.drivers()


def _server(site, fault):
    return [site.server.own]


# The farm itself has to replace these. The site restarts the others.
_REPLACEABLE = (_worker, _fork_server, _compiler, _driver)


def _break_link(how):
    def strike(run, fault):
        link = run.site.links[fault.kind.part]
        link.slow(fault.seconds / 15) if how == "slow" else getattr(link, how)()
        run.note_struck(fault)
        time.sleep(fault.seconds)
        if fault.is_lasting and how != "slow":
            run.witness.await_alarm(fault.kind.part)
        link.mend()

    return strike


def _fill_disk(run, fault):
    with run.site.minio.full() as top_up:
        run.note_struck(fault)
        time.sleep(fault.seconds)
        if fault.is_lasting:
            run.witness.await_alarm("store", top_up)
    # A store that stays full for 30 s rightly fails shards, so something has to be stored between two of these.
    run.await_new_results()


def _maintain(run, fault):
    """A sweep comes upon packs that workers have yet to report, and a purge rewrites all that have a dead member."""
    run.note_struck(fault)
    for arguments in (["gc"], ["purge", "--key", "0" * 64]):
        if (done := run.cache_command(*arguments)).returncode:
            run.complain(f"`farm cache {arguments[0]}` exited with {done.returncode}: {done.stderr[-500:]}")


def _disturb_client(number):
    def strike(run, fault):
        """A `farm build` of two of the kernels. If an outage turns it away, it is run again, as its user would."""
        names = random.Random(fault.seed).sample(sorted(run.workload.sources), 2)
        folder = run.site.folder / f"client-{fault.number}"
        command = [FARM, "build", run.workload.write(folder, names), "--server", run.site.url, "-o", folder / "out"]
        options = {"env": {**os.environ, "FARM_HOME": str(folder / "home")}, "text": True, "stderr": subprocess.PIPE}
        client = subprocess.Popen(command, stdout=subprocess.DEVNULL, **options)
        time.sleep(fault.seconds / 2)
        client.send_signal(number)
        run.note_struck(fault)
        if number == signal.SIGSTOP:
            time.sleep(_LASTING_SECONDS if fault.is_lasting else fault.seconds)
            client.send_signal(signal.SIGCONT)
        deadline = time.monotonic() + _CLIENT_SECONDS
        while True:
            said = client.communicate(timeout=max(deadline - time.monotonic(), 1))[1]
            if client.returncode not in (_UNAVAILABLE, -signal.SIGKILL) or "Traceback" in said:
                break
            time.sleep(3)
            client = subprocess.Popen(command, stdout=subprocess.DEVNULL, **options)
        if client.returncode:
            run.complain(f"a client exited with {client.returncode}: {said[-500:]}")
        elif differing := run.workload.differing_folders(folder / "out", names):
            run.complain(f"a client's files differ from the clean build's for {differing}")

    return strike


# The exit status of a command that cannot reach the farm.
_UNAVAILABLE = 3

# Faults that stop the whole farm while it restarts are the rarest, or a campaign would do little but wait.
KINDS = {
    kind.name: kind
    for kind in (
        Kind("kill-compiler", 8, "node", "workers", _kill(_compiler)),
        Kind("freeze-compiler", 8, "node", "workers", _freeze(_compiler)),
        Kind("kill-fork-server", 3, "node", "workers", _kill(_fork_server)),
        Kind("freeze-fork-server", 3, "node", "workers", _freeze(_fork_server)),
        Kind("kill-worker", 6, "node", "workers", _kill(_worker)),
        Kind("freeze-worker", 8, "node", "workers", _freeze(_worker)),
        Kind("kill-node", 3, "node", "workers", _kill(_node)),
        Kind("freeze-node", 6, "node", "workers", _freeze(_node)),
        Kind("kill-head", 1, "head", "workers", _kill(_head)),
        Kind("freeze-head", 2, "head", "workers", _freeze(_head)),
        Kind("kill-driver", 2, "driver", "workers", _kill(_driver)),
        Kind("freeze-driver", 4, "driver", "workers", _freeze(_driver)),
        Kind("kill-server", 2, "server", "server", _kill(_server)),
        Kind("freeze-server", 4, "server", "server", _freeze(_server)),
        Kind("kill-client", 4, "client", None, _disturb_client(signal.SIGKILL)),
        Kind("freeze-client", 4, "client", None, _disturb_client(signal.SIGSTOP)),
        *(
            Kind(f"{how}-{name}", 5, part, part, _break_link(how))
            for name, part in (("database", "index"), ("bucket", "store"))
            for how in ("cut", "stall", "slow")
        ),
        Kind("fill-disk", 4, "store", "store", _fill_disk),
        Kind("maintain", 4, "store", None, _maintain),
    )
}


def plan(seed, count, nodes, names=()):
    """Every kind once, if there are that many faults, and the rest by weight. With `names`, just those, all lasting."""
    chance, kinds = random.Random(seed), list(KINDS.values())
    chosen = chance.sample(kinds, min(count, len(kinds)))
    chosen += chance.choices(kinds, [kind.weight for kind in kinds], k=count - len(chosen))
    chance.shuffle(chosen)
    return [
        Fault(
            number,
            kind,
            node=chance.randrange(nodes),
            seconds=chance.uniform(0.3, 3),
            is_lasting=bool(names) or chance.random() < _LASTING_SHARE,
            seed=chance.getrandbits(32),
        )
        for number, kind in enumerate([KINDS[name] for name in names] or chosen, 1)
    ]
