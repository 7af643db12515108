"""What is built: many small, distinct kernels for twenty targets, and the digests that a clean build gives them."""

import json
import math
import os
import subprocess

from tests.support import FARM, function, sha256, write_project

TARGETS = [
    *(f"compute_{version}" for version in (50, 52, 60, 61, 70, 75, 80, 86, 90, 100)),
    *(f"sm_{version}" for version in (80, 86, 87, 89, 90, 120)),
    *("gfx90a", "gfx942", "gfx950", "gfx1100"),
]


def _source(length):
    type_ = f"tensor<{length}xi32>"
    return function([type_], [type_], f"%y0 = stablehlo.not %x0 : {type_}")


class Workload:
    targets = TARGETS

    def __init__(self, shards):
        self.sources = {f"k{number}": _source(number + 2) for number in range(math.ceil(shards / len(TARGETS)))}
        self.shards = len(self.sources) * len(TARGETS)
        # Each kernel and target's key and artifacts.
        self.clean = {}

    def kernels(self):
        return [{"name": name, "source": source} for name, source in self.sources.items()]

    def write(self, folder, names):
        return write_project(folder, {name: self.sources[name] for name in names}, TARGETS)

    def build_cleanly(self, folder, cache):
        """With no server, Ray, PostgreSQL or bucket."""
        command = [FARM, "build", self.write(folder, self.sources), "--json"]
        done = subprocess.run(command, env={**os.environ, "FARM_HOME": str(cache)}, stdout=subprocess.PIPE, check=True)
        results = json.loads(done.stdout)["results"]
        self.clean = {(each["kernel"], each["target"]): (each["key"], each["artifacts"]) for each in results}

    def differing_shards(self, job):
        built = {(each.kernel, each.target): (each.key, each.artifacts) for each in job.results}
        return [shard for shard, clean in self.clean.items() if built.get(shard) != clean]

    def differing_folders(self, output, names):
        """The kernels whose folder does not hold exactly the clean build's files, besides its metadata.json."""
        return [
            name
            for name in names
            if {sha256(path.read_bytes()) for path in (output / name).rglob("*") if _is_artifact(path)}
            != {digest for target in TARGETS for digest in self.clean[name, target][1].values()}
        ]


def _is_artifact(path):
    return path.is_file() and path.name != "metadata.json"
