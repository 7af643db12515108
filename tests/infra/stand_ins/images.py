"""Makes the images that the deployment files name, with no registry of images.

`build_image` runs every instruction of infra/Dockerfile on a bare Debian, which takes minutes. `development_image`
skips those that install something, and uses this machine's files and the development environment in their place.
"""

import dataclasses
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import dockerfile

from tests.infra.stand_ins.containers import DEFAULT_PATH, Image
from tests.support import ROOT, need_program

INSTRUCTIONS = dockerfile.parse_file(str(ROOT / "infra/Dockerfile"))
_BASE = "python:3.11-slim-bookworm"
# A build step reaches the package registries as this machine does.
_REGISTRY_FILES = ("/etc/hosts", "/etc/resolv.conf", "/etc/ssl/certs/ca-certificates.crt")
_REGISTRY_VARIABLES = ("PIP_INDEX_URL", "PIP_CERT", "PIP_DEFAULT_TIMEOUT", "http_proxy", "https_proxy", "no_proxy")

# This does what the entry point of PostgreSQL's image does, apart from leaving out the syncs.
_POSTGRES = """
data=/var/lib/postgresql/data
as_owner="setpriv --reuid=nobody --regid=nogroup --clear-groups --pdeathsig=KILL"
if [ ! -e $data/PG_VERSION ]; then
  chown nobody $data && echo "$POSTGRES_PASSWORD" > /tmp/password
  $as_owner initdb --username="$POSTGRES_USER" --pwfile=/tmp/password --no-sync -E UTF8 $data
  echo "host all all all scram-sha-256" >> $data/pg_hba.conf
  echo "CREATE DATABASE $POSTGRES_USER" | $as_owner postgres --single -F -D $data postgres
fi
exec $as_owner postgres -F -D $data -h '*' -k /tmp
"""


def _configured(image, instruction):
    """Apply an instruction that changes no file."""
    match instruction.cmd.upper(), instruction.value:
        case "ENV", words:
            return dataclasses.replace(image, environment=image.environment | _variables(words))
        case "USER", (user,):
            return dataclasses.replace(image, user=user)
        case "WORKDIR", (folder,):
            return dataclasses.replace(image, folder=folder)
        case "CMD", command if instruction.json:
            return dataclasses.replace(image, command=command)
        case "EXPOSE", _:
            return image
    raise NotImplementedError(instruction.original)


def _variables(words):
    # Some releases of the parser follow each name and value with their separator.
    words = [word for word in words if word != "="]
    return dict(zip(words[::2], words[1::2], strict=True))


def _machine_image(*folders, programs, **fields):
    """Return an image of this machine's own files, in which any user may read these folders."""
    resolved = dict.fromkeys(Path(folder).resolve() for folder in folders)
    # A folder inside another, as .venv is in a clone, comes with that one, which is read-only.
    folders = tuple(folder for folder in resolved if resolved.keys().isdisjoint(folder.parents))
    parents = {str(parent) for folder in folders for parent in folder.parents}
    setup = (shlex.join(["chmod", "o+x", *parents]),)
    return Image(Path("/"), folders, setup, {"PATH": f"{programs}:{DEFAULT_PATH}"}, **fields)


def development_image():
    image = _machine_image(ROOT, sys.prefix, sys.base_prefix, programs=Path(sys.prefix).resolve() / "bin")
    image.environment["PYTHONPATH"] = str(ROOT.resolve())
    # The base image has no user but root, and this machine may have the one that the Dockerfile adds.
    setup = [*image.setup, "sed -i '/^farm:/d; /:x:1000:/d' /etc/passwd /etc/group && rm -rf /home/farm"]
    for instruction in INSTRUCTIONS:
        if instruction.cmd.upper() == "RUN":
            setup += [line for line in instruction.value if not line.startswith(("apt-get ", "pip "))]
        elif instruction.cmd.upper() not in ("FROM", "COPY", "ARG"):
            image = _configured(image, instruction)
    return dataclasses.replace(image, setup=tuple(setup))


def third_party_image(name):
    """Return a stand-in for PostgreSQL's or MinIO's image, made of the program that the other tests use."""
    program = {"postgres": "initdb", "quay.io/minio/minio": "minio"}[name.partition(":")[0]]
    programs = Path(need_program(program)).resolve().parent
    image = _machine_image(programs.parent, programs=programs)
    if program == "initdb":
        return dataclasses.replace(image, command=("sh", "-ec", _POSTGRES), stop_signal=signal.SIGINT)
    return dataclasses.replace(image, environment=image.environment | {"HOME": "/tmp"})


def copy_context(destination):
    """Copy what .dockerignore lets through. It ignores everything, names exceptions, and ignores some names again."""
    everything, *patterns = (ROOT / ".dockerignore").read_text().split()
    assert everything == "*" and all(pattern.startswith(("!", "**/")) for pattern in patterns)
    ignore = shutil.ignore_patterns(*(pattern[3:] for pattern in patterns if pattern.startswith("**/")))
    destination.mkdir()
    for name in [pattern[1:] for pattern in patterns if pattern.startswith("!")]:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, destination / name, ignore=ignore)
        else:
            shutil.copy(ROOT / name, destination)


def _run_step(image, line, arguments):
    mounts = "mount -t proc proc proc && mount --rbind /dev dev"
    mounts += "".join(f" && mount --bind -o ro {path} .{path}" for path in _REGISTRY_FILES if Path(path).exists())
    inherited = {name: os.environ[name] for name in _REGISTRY_VARIABLES if name in os.environ}
    assert image.user == "0"
    subprocess.run(
        ["unshare", "--mount", "--pid", "--kill-child", "sh", "-c", f'{mounts} && chroot . sh -c "$0"', line],
        cwd=image.root,
        env={"HOME": "/root", **inherited, **arguments, **image.environment},
        check=True,
    )


def _make_base(root):
    """Make a minimal Debian with Python in /usr/local and no compiler, as the Dockerfile's base image is."""
    packages = "--include=ca-certificates,netbase,python3-venv"
    subprocess.run([need_program("debootstrap"), "--variant=minbase", packages, "bookworm", root], check=True)
    (root / "etc/hosts").touch()
    _run_step(Image(root), "python3 -m venv /usr/local && apt-get clean", {})


def build_image(folder):
    _make_base(folder / "base")
    copy_context(folder / "context")
    for number, instruction in enumerate(INSTRUCTIONS):
        match instruction.cmd.upper(), instruction.value:
            case "FROM", (base, *named):
                assert base == _BASE
                image, arguments = Image(folder / (named[-1] if named else f"stage{number}")), {}
                subprocess.run(["cp", "-a", folder / "base", image.root], check=True)
            case "ARG", (assignment,):
                arguments |= dict([assignment.split("=", 1)])
            case "COPY", (source, destination):
                (stage,) = [flag.removeprefix("--from=") for flag in instruction.flags] or ["context"]
                shutil.copytree(folder / stage / source.lstrip("/"), image.root / destination.lstrip("/"))
            case "RUN", (line,):
                _run_step(image, line, arguments)
            case _:
                image = _configured(image, instruction)
    return image
