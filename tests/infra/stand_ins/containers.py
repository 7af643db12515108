"""Runs a command as a container engine would, with util-linux and iproute2. It takes root.

A `Host` is a network namespace with nothing in it but bridges, so no packet can leave it. A `Container` has a host name
and addresses of its own on those bridges, its own process ids, and a private overlay on its image. So the names, ports,
paths and users in the deployment files all work as they are written.
"""

import contextlib
import ctypes
import shlex
import signal
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from tests.support import wait_until

DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
# While bash waits for its command, it reaps every orphan, which is all that an engine's init process is for.
_INIT = ("bash", "-c", '"$@"; exit $?', "init")


@dataclass(frozen=True)
class Image:
    root: Path
    # These folders of the machine appear read-only at the same paths.
    shared: tuple[Path, ...] = ()
    # These shell commands run as root in each new container, for an image whose `root` must not be changed.
    setup: tuple[str, ...] = ()
    environment: dict[str, str] = field(default_factory=lambda: {"PATH": DEFAULT_PATH})
    user: str = "0"
    folder: str = "/"
    command: tuple[str, ...] = ()
    stop_signal: int = signal.SIGTERM


class _Namespaces:
    """New namespaces, held by a process that ends when the test's process does."""

    def __init__(self, *kinds):
        self._kinds = [f"--{kind}" for kind in kinds]
        command = ["unshare", *self._kinds, "sh", "-c", "echo; exec cat"]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline(), "cannot create namespaces"
        self.pid = self._holder.pid

    def enter(self):
        return ["nsenter", f"--target={self.pid}", *self._kinds]

    def run(self, *lines):
        subprocess.run([*self.enter(), "sh", "-ec", "\n".join(lines)], check=True, env={"PATH": DEFAULT_PATH})

    def close(self):
        self._holder.communicate()


class Host:
    def __init__(self, folder):
        self.folder = folder
        self.containers = []
        self._bridges = []
        self._namespaces = _Namespaces("net")
        self._namespaces.run("ip link set lo up")

    def connect(self, container, network):
        """Plug a container into a network, and return its address there. No network has a default route."""
        if network not in self._bridges:
            self._bridges.append(network)
            bridge = len(self._bridges)
            self._namespaces.run(
                f"ip link add br{bridge} up type bridge", f"ip address add 10.0.{bridge}.1/24 dev br{bridge}"
            )
        bridge, number = self._bridges.index(network) + 1, self.containers.index(container) + 2
        peer = f"peer name eth{bridge} netns {container.namespaces.pid}"
        self._namespaces.run(f"ip link add v{bridge}-{number} up master br{bridge} type veth {peer}")
        address = f"10.0.{bridge}.{number}"
        container.namespaces.run(f"ip address add {address}/24 dev eth{bridge}", f"ip link set eth{bridge} up")
        return address

    def publish_names(self):
        """Write each container's /etc/hosts, with the names of all that share a network with it."""
        for reader in self.containers:
            lines = ["127.0.0.1 localhost\n"] + [
                f"{address} {' '.join(other.names)}\n"
                for other in self.containers
                for network, address in other.addresses.items()
                if network in reader.addresses
            ]
            # New names come last, so a reader never sees the file without those that it had.
            with (reader.folder / "hosts").open("r+") as hosts:
                hosts.writelines(lines)

    @contextlib.contextmanager
    def entered(self):
        """Within the block, this thread's new sockets and child processes are on this host, and off the machine's."""
        with Path("/proc/thread-self/ns/net").open() as own, Path(f"/proc/{self._namespaces.pid}/ns/net").open() as new:
            _set_namespace(new)
            try:
                yield
            finally:
                _set_namespace(own)

    def close(self):
        for container in self.containers:
            container.close()
        self._namespaces.close()


def _set_namespace(opened):
    if ctypes.CDLL(None, use_errno=True).setns(opened.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns failed")


class Container:
    """A container that has been created, and not yet started. `volumes` maps its paths to the machine's folders."""

    def __init__(self, host, name, image, environment, networks, *, volumes=None, shared_memory=2**26, has_init=False):
        self.image = image
        self.environment = image.environment | environment
        self.names = [f"container{len(host.containers)}", name]
        self.folder = host.folder / self.names[0]
        self.folder.mkdir()
        self.addresses = {}
        self.process = None
        self._has_init = has_init
        self._root = self.folder / "private/root"
        self.namespaces = _Namespaces("net", "uts", "ipc", "mount")
        host.containers.append(self)
        self._mount(volumes or {}, shared_memory)
        self.namespaces.run("ip link set lo up", f"hostname {self.names[0]}")
        self.addresses = {network: host.connect(self, network) for network in networks}
        host.publish_names()

    def _mount(self, volumes, shared_memory):
        private, root = self._root.parent, self._root
        (self.folder / "hosts").touch()
        layers = f"lowerdir={self.image.root},upperdir={private}/upper,workdir={private}/work"
        binds = [("ro", path, path) for path in self.image.shared]
        binds += [("rw", source, path) for path, source in volumes.items()]
        self.namespaces.run(
            # The upper layer has a file system of its own, since the lower one may be all of the machine's.
            f"mkdir {private} && mount -t tmpfs tmpfs {private} && mkdir {root} {private}/upper {private}/work",
            f"mount -t overlay -o {layers} overlay {root} && cd {root}",
            "mount -t tmpfs tmpfs tmp && mount --bind -o ro /sys sys && mount -t tmpfs -o mode=755 tmpfs dev",
            "cp -a /dev/null /dev/zero /dev/random /dev/urandom dev && ln -s /proc/self/fd dev/fd",
            f"mkdir dev/shm && mount -t tmpfs -o size={shared_memory} tmpfs dev/shm",
            f"rm -f etc/resolv.conf && touch etc/resolv.conf etc/hosts && mount --bind {self.folder}/hosts etc/hosts",
            *(f"mkdir -p .{path} && mount --bind -o {mode} {source} .{path}" for mode, source, path in binds),
            *(f"chroot . sh -ec {shlex.quote(line)}" for line in self.image.setup),
        )

    def _as_user(self, command):
        user = (f"--reuid={self.image.user}", f"--regid={self.image.user}", "--clear-groups", "--no-new-privs")
        variables = (f"{name}={value}" for name, value in self.environment.items())
        return ["setpriv", *user, "--pdeathsig=KILL", "env", "-i", f"--chdir={self.image.folder}", *variables, *command]

    def start(self, command=()):
        """Start the command, or the image's. It ends with the test's process. A stopped container keeps its files."""
        command = self._as_user([*_INIT * self._has_init, *(command or self.image.command)])
        unshare = ("unshare", "--pid", "--kill-child", "--mount-proc", f"--root={self._root}")
        with (self.folder / "stdout").open("w") as stdout, (self.folder / "stderr").open("a") as stderr:
            self.process = subprocess.Popen(
                ["setpriv", "--pdeathsig=KILL", *self.namespaces.enter(), *unshare, *command],
                env={"PATH": DEFAULT_PATH},
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
            )
        return self

    def output(self):
        """Wait for the command to succeed, and return what it printed."""
        assert self.process.wait(600) == 0, self.log()
        return (self.folder / "stdout").read_text()

    def log(self):
        return "".join(path.read_text()[-6000:] for path in self.folder.glob("std*"))

    def _first_process(self):
        def children():
            assert self.process.poll() is None, self.log()
            return psutil.Process(self.process.pid).children()

        (first,) = wait_until(children)
        # It has entered the container's root once it sees the container's own /etc/hosts.
        wait_until(lambda: children() and (self.folder / "hosts").samefile(f"/proc/{first.pid}/root/etc/hosts"))
        return first

    def succeeds(self, command):
        """Run another command in the running container, as a health check does."""
        enter = (*self.namespaces.enter(), f"--target={self._first_process().pid}", "--pid", "--root", "--wd")
        done = subprocess.run([*enter, *self._as_user(command)], env={"PATH": DEFAULT_PATH}, capture_output=True)
        return done.returncode == 0

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def stop(self, grace_seconds):
        """Send the stop signal, and return the exit code. Raise if the engine would have had to kill the container."""
        first = self._first_process()
        # An engine's init would pass the signal on to its oldest child.
        main = min(first.children(), key=psutil.Process.create_time) if self._has_init else first
        main.send_signal(self.image.stop_signal)
        return self.process.wait(grace_seconds)

    def kill(self):
        if self.process and self.process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._first_process().kill()
            self.process.wait()

    def remove(self):
        """Kill the container, and let its name go."""
        self.kill()
        self.addresses = {}

    def close(self):
        self.kill()
        self.namespaces.close()
        # pytest shows this only if the test fails.
        print(f"--- {self.names[1]}\n{self.log()}")
