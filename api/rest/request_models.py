"""The request bodies of jobs, links and lookups, as pydantic models that expand into shards.

A list's or a mapping's length is checked before its items are, so a huge one is refused cheaply. The sources' sizes are
checked later, by `KernelsBody.shards`. `json_bodies` and the middleware have already bounded the body as a whole.
"""

import base64
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, Self

from fastapi import HTTPException, Query
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from cache.entries import Cache
from cache.errors import MissingBlob
from cache.keys import digest_of
from farm.errors import UsageError
from farm.spec.fields import Digest
from farm.spec.kernels import (
    MAX_SHARDS,
    MAX_SOURCE_BYTES,
    MAX_WEIGHTS_BYTES,
    check_name,
    check_shard_count,
    check_weights_size,
    over_limit,
    split_list,
)
from farm.spec.projects import check_project
from farm.spec.shards import ShardSpec, link_specs
from workers.spec.links import Interface, files_of
from workers.spec.options import Options
from workers.spec.spelling import suggest
from workers.spec.targets import find_target
from workers.spec.weights import ELEMENT_BYTES, SuppliedTensor, code_of, table_of, with_table

# There are about a hundred targets, so these leave room for repeats.
_MAX_TARGETS, _MAX_TARGETS_CHARACTERS = 1024, 16_384
_MAX_WEIGHTS, _MAX_WEIGHT_RANK = 100_000, 64
_MAX_COPIED_BYTES = 256 * 2**20
_MAX_OPTIONS, _MAX_OPTION_LENGTH = 64, 1024
# These options say something of each argument or kernel, and a whole model has thousands.
_PER_ARGUMENT_OPTIONS = ("argument_shapes", "argument_values", "tuning")
_MAX_ARGUMENTS, _MAX_ARGUMENTS_CHARACTERS = 65_536, 2**20


def _check_length(value: Any, limit: int, what: str = "it") -> Any:
    if isinstance(value, str | list | dict) and len(value) > limit:
        unit = "characters" if isinstance(value, str) else "items"
        raise ValueError(f"{what} has {len(value):,} {unit}, and the limit is {limit:,}")
    return value


def at_most(limit: int) -> BeforeValidator:
    """Return a validator that bounds the length of a list, a mapping or a string before its items are validated."""
    return BeforeValidator(lambda value: _check_length(value, limit))


def _bounded_options(options: Any) -> Any:
    """Bound the count, lengths and nesting of raw options. Anything but a mapping is left for pydantic to refuse."""
    _check_length(options, _MAX_OPTIONS)
    if not isinstance(options, dict):
        return options
    for name, value in options.items():
        if name == "language":
            # Its own model bounds each of its fields.
            continue
        limit = _MAX_OPTION_LENGTH
        if name in _PER_ARGUMENT_OPTIONS:
            limit = _MAX_ARGUMENTS_CHARACTERS if isinstance(value, str) else _MAX_ARGUMENTS
        _check_length(value, limit, what := f"the option {name[:80]!a}")
        if isinstance(value, list | dict):
            _check_nested(value, what)
    return options


def _check_nested(value: list[Any] | dict[str, Any], what: str, depth: int = 1) -> None:
    for item in [*value, *value.values()] if isinstance(value, dict) else value:
        _check_length(item, _MAX_OPTION_LENGTH, f"an item of {what}")
        if isinstance(item, list | dict):
            if depth > 1:
                raise ValueError(f"{what} is nested too deeply")
            _check_nested(item, what, depth + 1)


def target_names(given: Sequence[str]) -> list[str]:
    """Split strings such as `sm_80,gfx942` into names, after bounding their total length."""
    if sum(map(len, given)) > _MAX_TARGETS_CHARACTERS:
        raise UsageError(f"the targets have more than the limit of {_MAX_TARGETS_CHARACTERS:,} characters")
    return split_list(given)


@functools.lru_cache(maxsize=256)
def _intern(value: Hashable) -> Hashable:
    """Return one object for all equal values, since most of a large job's kernels have the same targets and options."""
    return value


def _check_dtype(name: str) -> str:
    if name not in ELEMENT_BYTES:
        raise ValueError(f"unknown dtype {name!a}. {suggest(name, ELEMENT_BYTES, 'Give its name in NumPy.')}")
    return name


def _resolve_targets(names: tuple[str, ...]) -> Hashable:
    return _intern(tuple(dict.fromkeys(find_target(name).name for name in target_names(names))))


Targets = Annotated[
    tuple[str, ...],
    Field(max_length=_MAX_TARGETS, fail_fast=True, examples=[["sm_80", "gfx942"]]),
    at_most(_MAX_TARGETS),
    AfterValidator(_resolve_targets),
]
Project = Annotated[str, AfterValidator(check_project), Query(description="Whose last builds explain a miss.")]


class Body(BaseModel):
    """A request body that refuses an unknown key, and suggests the nearest known one."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _suggest_keys(cls, given: Any) -> Any:
        if isinstance(given, dict) and (unknown := given.keys() - cls.model_fields.keys()):
            key = next(iter(unknown))
            raise ValueError(f"unknown key {key[:80]!a}. {suggest(key[:200], cls.model_fields)}".strip())
        return given


class WeightBody(Body):
    """A blob of row-major, little-endian elements."""

    digest: Digest
    dtype: Annotated[str, at_most(64), AfterValidator(_check_dtype), Field(examples=["float32"])]
    shape: Annotated[tuple[Annotated[int, Field(ge=0, le=MAX_WEIGHTS_BYTES)], ...], at_most(_MAX_WEIGHT_RANK)]

    def row(self) -> SuppliedTensor:
        size = math.prod(self.shape) * ELEMENT_BYTES[self.dtype]
        return SuppliedTensor(self.digest, size, self.dtype, self.shape, "the request")


class KernelBody(Body):
    name: Annotated[str, at_most(1024), AfterValidator(check_name)]
    source: str | None = None
    source_base64: str | None = Field(None, description="For bytes that are not text.")
    source_digest: Digest | None = None
    options: Annotated[Options, BeforeValidator(_bounded_options), AfterValidator(_intern)] = Options()
    targets: Targets = Field((), description="In place of the job's.")
    weights: Annotated[dict[Annotated[str, at_most(1024)], WeightBody], at_most(_MAX_WEIGHTS)] = Field(
        {}, description="The tensors that the source names, by name."
    )

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.source, self.source_base64, self.source_digest).count(None) != 2:
            raise ValueError("give either `source` or `source_digest`, or else `source_base64`")
        return self

    def contents(self) -> bytes:
        """Return the bytes of a source that came in the body, as text or as base64."""
        too_large = f"the source of '{self.name}' is larger than the limit of 64 MiB"
        # This is a lower bound on the size, so that a huge source is refused before it is decoded.
        if max(len(self.source or ""), len(self.source_base64 or "") * 3 // 4 - 2) > MAX_SOURCE_BYTES:
            raise HTTPException(413, too_large)
        try:
            data = base64.b64decode(self.source_base64 or "", validate=True)
        except ValueError as error:
            raise UsageError(f"the source of '{self.name}' is not base64: {error}") from None
        data = data or (self.source or "").encode(errors="surrogatepass")
        if len(data) > MAX_SOURCE_BYTES:
            raise HTTPException(413, too_large)
        return data

    def with_weights(self, source: bytes) -> bytes:
        """Return the source with this kernel's weights added to its table."""
        rows = {name: weight.row() for name, weight in self.weights.items()}
        check_weights_size(sum(row.size for row in rows.values()), f"the kernel '{self.name}'")
        try:
            source = with_table(code_of(source), table_of(source) | rows)
        except ValueError as error:
            raise UsageError(f"the kernel '{self.name}': {error}") from None
        if len(source) > MAX_SOURCE_BYTES:
            raise HTTPException(413, over_limit(f"the source of '{self.name}'"))
        return source


EXAMPLE = """func.func @main(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = stablehlo.tanh %x : tensor<?xf32>
  return %y : tensor<?xf32>
}"""


class KernelsBody(Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"kernels": [{"name": "tanh", "source": EXAMPLE}], "targets": ["sm_80"]}]}
    )

    kernels: Annotated[
        list[KernelBody], Field(min_length=1, max_length=MAX_SHARDS, fail_fast=True), at_most(MAX_SHARDS)
    ]
    targets: Targets = ()
    priority: int = Field(0, ge=-100, le=100, description="Higher runs first. Above 0 takes the scope `priority`.")

    def shards(self, cache: Cache) -> tuple[list[ShardSpec], dict[str, bytes]]:
        """Return a shard for each kernel and target, and the sources that came in the body, by digest.

        Nothing is stored. A source that the body only names by its digest must be in the cache already.
        """
        check_shard_count(sum(len(kernel.targets or self.targets) for kernel in self.kernels))
        sources: dict[str, bytes] = {}
        digests = [kernel.source_digest or _add(sources, kernel.contents()) for kernel in self.kernels]
        named_by_digest = set(digests) - sources.keys()
        sizes = cache.blob_sizes(named_by_digest) if named_by_digest else {}
        if unknown := named_by_digest - sizes.keys():
            raise UsageError(f"no source has the digest {min(unknown)}: send it to PUT /v1/blobs/{{sha256}} first")
        if max(sizes.values(), default=0) > MAX_SOURCE_BYTES:
            raise HTTPException(413, "a `source_digest` names a blob larger than the limit of 64 MiB for a source")
        specs, copied_bytes = [], 0
        for kernel, digest in zip(self.kernels, digests, strict=True):
            if not (targets := kernel.targets or self.targets):
                raise UsageError(f"the kernel '{kernel.name}' has no targets")
            if kernel.weights:
                # A small request could name one large source many times over, and each use makes a copy of it.
                source = sources[digest] if digest in sources else _read(cache, digest)
                if (copied_bytes := copied_bytes + len(source)) > _MAX_COPIED_BYTES:
                    raise HTTPException(413, "the sources of the kernels with `weights` have more than 256 MiB in all")
                digest = _add(sources, kernel.with_weights(source))
            specs += [ShardSpec(kernel.name, target, digest, kernel.options) for target in targets]
        used = {spec.source for spec in specs}
        return specs, {digest: data for digest, data in sources.items() if digest in used}

    def check_blobs_are_stored(self, cache: Cache) -> None:
        """Raise unless every weight and file that the body lists has been uploaded. A lookup does not need that."""
        self._check_files(cache)
        weights = [(name, weight.row()) for kernel in self.kernels for name, weight in kernel.weights.items()]
        sizes = cache.keep_blobs({row.digest for _, row in weights}) if weights else {}
        for name, row in weights:
            if row.digest not in sizes:
                raise UsageError(f"the weight {name[:200]!a} is not here: send it to PUT /v1/blobs/{row.digest} first")
            if sizes[row.digest] != row.size:
                raise UsageError(
                    f"the weight {name[:200]!a} has {sizes[row.digest]:,} bytes, and its type takes {row.size:,}"
                )

    def _check_files(self, cache: Cache) -> None:
        of_kernels = [(each.name, files_of(each.options)) for each in self.kernels if each.options.language]
        digests = {digest for _, files in of_kernels for digest in files}
        sizes = cache.keep_blobs(digests) if digests else {}
        if unknown := digests - sizes.keys():
            raise UsageError(f"no file has the digest {min(unknown)}: send it to PUT /v1/blobs/{{sha256}} first")
        for name, files in of_kernels:
            if sum(map(sizes.__getitem__, files)) > MAX_SOURCE_BYTES:
                raise HTTPException(413, over_limit(f"what '{name}' includes"))


def _add(sources: dict[str, bytes], source: bytes) -> str:
    sources[digest := digest_of(source)] = source
    return digest


def _read(cache: Cache, digest: str) -> bytes:
    try:
        return cache.read(digest)
    except MissingBlob as error:
        raise UsageError(f"{error}: send it to PUT /v1/blobs/{{sha256}} again") from None


class LinksBody(KernelsBody):
    interface: Interface = Field(
        "farm", description="What the objects export: see the manual's pages on C and TensorFlow."
    )

    def shards(self, cache: Cache) -> tuple[list[ShardSpec], dict[str, bytes]]:
        specs, sources = super().shards(cache)
        return link_specs(specs, self.interface), sources
