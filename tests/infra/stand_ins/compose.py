"""Does to compose.yaml what `docker compose run`, `up`, `stop` and `down` do. Compose itself resolves the file."""

import json
import re
import shutil

from tests.infra.stand_ins.containers import DEFAULT_PATH, Container
from tests.infra.stand_ins.images import third_party_image
from tests.infra.stand_ins.manual import command_with, shell
from tests.support import ROOT, need_program, wait_until

_HONOURED = {"command", "depends_on", "deploy", "entrypoint", "environment", "healthcheck", "image", "init"}
_HONOURED |= {"networks", "ports", "shm_size", "stop_grace_period", "volumes"}
# Nothing is restarted, so a service that starts too early fails the test.
_IGNORED = {"build", "pull_policy", "restart", "ulimits"}


def resolve(folder, override=None):
    """Return the services as Compose understands them, with the manual's secrets and a compose.override.yaml."""
    shutil.copy(ROOT / "infra/compose.yaml", folder)
    if override:
        (folder / "compose.override.yaml").write_text(json.dumps({"services": override}))
    shell(command_with("> .env"), folder, PATH=DEFAULT_PATH)
    # `config` needs no engine, so it is given the address of none.
    no_engine = {"HOME": str(folder), "DOCKER_HOST": f"unix://{folder}/none"}
    return json.loads(shell(f"{need_program('docker-compose')} config --format json", folder, **no_engine))["services"]


def _seconds(duration):
    return sum(int(count) * {"m": 60, "s": 1}[unit] for count, unit in re.findall(r"(\d+)([ms])", duration))


class Compose:
    def __init__(self, host, image, override=None):
        self.services = resolve(host.folder, override)
        self.containers = {}
        self._host = host
        self._image = image

    def create(self, name):
        service = self.services[name]
        assert service.keys() <= _HONOURED | _IGNORED
        volumes = {each["target"]: self._host.folder / each["source"] for each in service.get("volumes", ())}
        for folder in volumes.values():
            folder.mkdir(exist_ok=True)
        is_ours = service["image"] == self.services["server"]["image"]
        return Container(
            self._host,
            name,
            self._image if is_ours else third_party_image(service["image"]),
            service["environment"],
            service["networks"],
            volumes=volumes,
            shared_memory=service.get("shm_size", 2**26),
            has_init=service.get("init", False),
        )

    def run(self, name, *command):
        """Start what a service depends on, and then one more container of it."""
        self._start_dependencies(name)
        return self.create(name).start(command or self._command(name))

    def up(self, *names):
        """Start these services or all, each once its dependencies allow, and wait until they are healthy."""
        for name in names or self.services:
            self._start(name)
        for name in names or self.services:
            for container in self.containers[name]:
                self.wait_until_healthy(name, container)

    def wait_until_healthy(self, name, container):
        if check := self.services[name].get("healthcheck"):
            kind, *command = check["test"]
            assert kind == "CMD"
            wait_until(lambda: container.succeeds(command))

    def stop(self, name):
        """Stop a service within its grace period, and return its containers' exit codes."""
        grace = _seconds(self.services[name].get("stop_grace_period", "10s"))
        return [container.stop(grace) for container in self.containers[name]]

    def down(self):
        """Remove every container, and keep the volumes."""
        for container in self._host.containers:
            container.remove()
        self.containers = {}

    def url(self, container):
        """Return where the server's published port leads. Only a network that is not internal can publish one."""
        (port,) = self.services["server"]["ports"]
        return f"http://{container.addresses['outside']}:{port['target']}"

    def _command(self, name):
        return [*(self.services[name]["entrypoint"] or ()), *(self.services[name]["command"] or ())]

    def _start(self, name):
        self._start_dependencies(name)
        if name not in self.containers:
            replicas = self.services[name].get("deploy", {}).get("replicas", 1)
            self.containers[name] = [self.create(name) for _ in range(replicas)]
        for container in self.containers[name]:
            if not container.process or container.process.returncode is not None:
                container.start(self._command(name))

    def _start_dependencies(self, name):
        needed = self.services[name].get("depends_on", {})
        for other in needed:
            self._start(other)
        for other, dependency in needed.items():
            if dependency["condition"] == "service_healthy":
                self.wait_until_healthy(other, *self.containers[other])
