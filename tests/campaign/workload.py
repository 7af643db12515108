"""What is built: many small, distinct kernels and some models, and the digests that a clean build gives them."""

import json
import math
import os
import subprocess

from tests.support import FARM, function, sha256, write_project
from tests.support.weighted_model import layered_model

TARGETS = [
    *(f"compute_{version}" for version in (50, 52, 60, 61, 70, 75, 80, 86, 90, 100)),
    *(f"sm_{version}" for version in (80, 86, 87, 89, 90, 120)),
    *("gfx90a", "gfx942", "gfx950", "gfx1100"),
]
MODEL_TARGETS = ["sm_80", "gfx942"]
_LAYERS, _SHARDS_PER_MODEL = 8, 1000


def _source(length):
    type_ = f"tensor<{length}xi32>"
    return function([type_], [type_], f"%y0 = stablehlo.not %x0 : {type_}")


class Workload:
    targets = TARGETS

    def __init__(self, shards):
        self.sources = {f"k{number}": _source(number + 2) for number in range(math.ceil(shards / len(TARGETS)))}
        # A model's layers are unlike any other's, so that it has all its kernels to compile whenever its turn comes.
        self.models = {
            f"model{number}": layered_model(_LAYERS, first_width=32 + number * (_LAYERS + 1), seed=number)
            for number in range(math.ceil(shards / _SHARDS_PER_MODEL))
        }
        self.shards = len(self.sources) * len(TARGETS) + len(self.models) * len(MODEL_TARGETS)
        # Each kernel and target's key and artifacts.
        self.clean = {}
        self.entries = 0

    def kernels(self):
        """The models are spread evenly among the other kernels, with one at the very start."""
        listed = [{"name": name, "source": source} for name, source in self.sources.items()]
        step = len(listed) // len(self.models) + 1
        for number, (name, source) in enumerate(self.models.items()):
            listed.insert(number * step, {"name": name, "source": source, "targets": MODEL_TARGETS})
        return listed

    def write(self, folder, names):
        return write_project(folder, {name: self.sources[name] for name in names}, TARGETS)

    def build_cleanly(self, folder, cache):
        """With no server, Ray, PostgreSQL or bucket."""
        environment = {**os.environ, "FARM_HOME": str(cache)}
        for project in (self.write(folder, self.sources), write_project(folder / "models", self.models, MODEL_TARGETS)):
            done = subprocess.run(
                [FARM, "build", project, "--json"], env=environment, stdout=subprocess.PIPE, check=True
            )
            for each in json.loads(done.stdout)["results"]:
                self.clean[each["kernel"], each["target"]] = each["key"], each["artifacts"]
                # A model also has entries for its kernels, its plan, its host code, and its program without weights.
                self.entries += 1 + (len(each["kernels"]) + 3 if each["kernels"] else 0)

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
