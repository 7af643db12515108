"""The rows of the tables of a model's kernels and weights. They come from the index, and no weight is read."""

from typing import Any, NamedTuple
from urllib.parse import quote

from cache.entries import Cache
from farm.inspection.builds import Build
from farm.inspection.model_kernels import ModelKernels
from farm.spec.status import KernelResult
from workers.spec.weights import ARTIFACT_PREFIX

MAX_ROWS = 1000


class File(NamedTuple):
    name: str
    digest: str
    size: int

    @property
    def path(self) -> str:
        """The file's URL. It ends in the name, which browsers use for the download, so no header holds user text."""
        return f"/files/{self.digest}/{quote(self.name, safe='')}"


class KernelRow(NamedTuple):
    kernel: KernelResult
    # This is its item of `device_functions`, which a CPU's kernels lack.
    function: dict[str, Any]


class WeightRow(NamedTuple):
    name: str
    dtype: str
    shape: list[int] | None
    # This is None if the entry holds only the program.
    file: File | None


def kernel_rows(cache: Cache, build: Build, source: tuple[str, bytes] | None) -> list[KernelRow]:
    """List a model's kernels in the order of its program. `source` is the one that the page links to."""
    if not build.entry or not build.entry.kernels:
        return []
    models = ModelKernels(cache, dict([source] if source else []))
    kernels = models.built(build.entry, source[0] if source else build.source)
    if build.job and build.state == "hit":
        kernels = [each.model_copy(update={"state": "hit"}) for each in kernels]
    functions = {function["name"]: function for function in build.functions}
    return [KernelRow(kernel, functions.get(kernel.name, {})) for kernel in kernels]


def weight_rows(build: Build) -> list[WeightRow]:
    if not (entry := build.entry):
        return []
    names = (name.removeprefix(ARTIFACT_PREFIX) for name in entry.artifacts if name.startswith(ARTIFACT_PREFIX))
    rows = []
    for weight in entry.metadata.get("weights") or [{"name": name} for name in names]:
        digest = entry.artifacts.get(ARTIFACT_PREFIX + weight["name"])
        # A slash would end the last part of the file's URL, even if it were quoted.
        file = File(f"{weight['name'].replace('/', '_')}.bin", digest, entry.sizes[digest]) if digest else None
        rows.append(WeightRow(weight["name"], weight.get("dtype", ""), weight.get("shape"), file))
    return rows
