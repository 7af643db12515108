"""Starts the pods of infra/kubernetes as a kubelet and KubeRay would. kubectl itself renders the objects."""

import base64
import contextlib
import json
import shlex

import httpx
import yaml

from tests.infra.stand_ins.containers import DEFAULT_PATH, Container
from tests.infra.stand_ins.manual import command_with, shell
from tests.support import ROOT, need_program, wait_until

# The database and the bucket come from the Compose file, so the pods join its network.
NETWORK = "inside"
_AGENT_PORT = 52365


def render():
    """Return the objects that `kubectl apply -k` would send, by kind."""
    rendered = shell(f"{need_program('kubectl')} kustomize infra/kubernetes", ROOT, KUBECONFIG="/dev/null")
    return {each["kind"]: each for each in yaml.safe_load_all(rendered)}


def _bytes(quantity):
    return int(quantity[:-2]) * {"Mi": 2**20, "Gi": 2**30}[quantity[-2:]]


class Pod:
    """A pod with one container."""

    def __init__(self, host, name, image, spec, secrets):
        self._spec = spec
        (self._described,) = spec["containers"]
        assert image.user != "0" or not spec["securityContext"]["runAsNonRoot"]
        environment = {}
        for source in self._described.get("envFrom", ()):
            environment |= secrets[source["secretRef"]["name"]]
        for variable in self._described.get("env", ()):
            reference = variable.get("valueFrom", {}).get("secretKeyRef")
            value = secrets[reference["name"]][reference["key"]] if reference else variable["value"]
            environment[variable["name"]] = value
        (mount,), (volume,) = self._described["volumeMounts"], spec["volumes"]
        assert (mount["name"], mount["mountPath"]) == (volume["name"], "/dev/shm")
        options = {"shared_memory": _bytes(volume["emptyDir"]["sizeLimit"])}
        options["has_init"] = spec.get("shareProcessNamespace", False)
        self.container = Container(host, name, image, environment, [NETWORK], **options)
        self.container.start(self._described.get("command", ()))

    def url(self, port):
        ports = {each["name"]: each["containerPort"] for each in self._described.get("ports", ())}
        return f"http://{self.container.addresses[NETWORK]}:{ports.get(port, port)}"

    def passes(self, probe):
        assert self.container.process.poll() is None, self.container.log()
        request, timeout = self._described[probe]["httpGet"], self._described[probe].get("timeoutSeconds", 1)
        with contextlib.suppress(httpx.TransportError):
            url = self.url(request["port"]) + request["path"]
            return httpx.get(url, timeout=timeout, trust_env=False, verify=False).is_success
        return False

    def wait_until_ready(self):
        for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
            wait_until(lambda probe=probe: probe not in self._described or self.passes(probe))

    def delete(self):
        """Stop the pod within its grace period, and return the exit code."""
        if hook := self._described.get("lifecycle", {}).get("preStop"):
            assert self.container.succeeds(hook["exec"]["command"])
        return self.container.stop(self._spec.get("terminationGracePeriodSeconds", 30))


class Kubernetes:
    """Takes the contents of the manual's s3.env and cache.env. Use it inside `Host.entered`."""

    def __init__(self, host, image, **env_files):
        self.objects = render()
        self._host = host
        self._image = image
        self._head = f"{self.objects['RayCluster']['metadata']['name']}-head-svc"
        for name, variables in env_files.items():
            (host.folder / f"{name}.env").write_text("".join(f"{key}={value}\n" for key, value in variables.items()))
        self._secrets = dict(self._create_secret(f"generic kernel-farm-{name} ") for name in ("ray", "s3", "cache"))

    def _create_secret(self, words):
        kubectl = f'kubectl() {{ {need_program("kubectl")} "$@" --dry-run=client -o json; }}'
        made = json.loads(self._shell(f"{kubectl}; {command_with(words)}"))
        return made["metadata"]["name"], {key: base64.b64decode(data).decode() for key, data in made["data"].items()}

    def _shell(self, command):
        return shell(command, self._host.folder, PATH=DEFAULT_PATH, KUBECONFIG="/dev/null")

    def create_token(self):
        """Start the pod of the manual's `kubectl run`, and return the token that it prints."""
        words = self._shell(f"printf '%s\\n' {command_with('kubectl run')}").splitlines()
        environment = dict(word.removeprefix("--env=").split("=", 1) for word in words if word.startswith("--env="))
        pod = Container(self._host, "token", self._image, environment, [NETWORK])
        return pod.start(words[words.index("--") + 1 :]).output().strip()

    def start_servers(self):
        spec = self.objects["Deployment"]["spec"]
        return [self._pod("server", spec["template"]["spec"]) for _ in range(spec["replicas"])]

    def start_head(self):
        group = self.objects["RayCluster"]["spec"]["headGroupSpec"]
        # The autoscaler is a container of its own, which needs the Kubernetes API and is left out here.
        return self._ray_pod(self._head, group, "--head", "--no-monitor", "--dashboard-host=0.0.0.0")

    def start_worker(self, cpus):
        """Start a worker pod. It gets fewer CPUs than the file says, so that it fits on any machine."""
        (group,) = self.objects["RayCluster"]["spec"]["workerGroupSpecs"]
        group = group | {"rayStartParams": group["rayStartParams"] | {"num-cpus": str(cpus)}}
        return self._ray_pod("worker", group, f"--address={self._head}:6379")

    def _ray_pod(self, name, group, *flags):
        """Add to a group's template what KubeRay adds: the command, the token, shared memory and the probes."""
        spec, authentication = group["template"]["spec"], self.objects["RayCluster"]["spec"]["authOptions"]
        (container,) = spec["containers"]
        memory = container["resources"]["limits"]["memory"]
        given = {"memory": _bytes(memory), "metrics-export-port": 8080, "dashboard-agent-listen-port": _AGENT_PORT}
        flags += tuple(f"--{flag}={value}" for flag, value in (given | group["rayStartParams"]).items())
        token = {"secretKeyRef": {"name": authentication["secretName"], "key": "auth_token"}}
        added = {
            "command": ["bash", "-c", f"ulimit -n 65536; ray start --block {shlex.join(flags)}"],
            "env": [
                *container.get("env", ()),
                {"name": "RAY_AUTH_MODE", "value": authentication["mode"]},
                {"name": "RAY_AUTH_TOKEN", "valueFrom": token},
            ],
            "volumeMounts": [{"name": "shared-mem", "mountPath": "/dev/shm"}],
            "readinessProbe": {"httpGet": {"path": "/api/healthz", "port": _AGENT_PORT}, "timeoutSeconds": 5},
        }
        volumes = [{"name": "shared-mem", "emptyDir": {"sizeLimit": memory}}]
        return self._pod(name, spec | {"containers": [container | added], "volumes": volumes})

    def _pod(self, name, spec):
        return Pod(self._host, name, self._image, spec, self._secrets)
