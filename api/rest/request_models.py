"""The request bodies of jobs, links and lookups, as pydantic models that expand into shards.

A list's or a mapping's length is checked before its items are, so a huge one is refused cheaply. The sources' sizes are
checked later, by `KernelsBody.shards`. `json_bodies` and the middleware have already bounded the body as a whole.
"""

import base64
import functools
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, Self

from fastapi import HTTPException, Query
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from cache.entries import Cache
from cache.keys import digest_of
from farm.errors import UsageError
from farm.spec.fields import Digest
from farm.spec.kernels import MAX_SHARDS, MAX_SOURCE_BYTES, check_name, check_shard_count, split_list
from farm.spec.projects import check_project
from farm.spec.shards import ShardSpec, link_specs
from workers.spec.links import Interface
from workers.spec.options import Options
from workers.spec.spelling import suggest
from workers.spec.targets import find_target

# There are about a hundred targets, so these leave room for repeats.
_MAX_TARGETS, _MAX_TARGETS_CHARACTERS = 1024, 16_384
_MAX_OPTIONS, _MAX_OPTION_LENGTH = 64, 1024
# These options say something of each argument, and a whole model has thousands.
_PER_ARGUMENT_OPTIONS = ("argument_shapes", "argument_values")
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


class KernelBody(Body):
    name: Annotated[str, at_most(1024), AfterValidator(check_name)]
    source: str | None = None
    source_base64: str | None = Field(None, description="For bytes that are not text.")
    source_digest: Digest | None = None
    options: Annotated[Options, BeforeValidator(_bounded_options), AfterValidator(_intern)] = Options()
    targets: Targets = Field((), description="In place of the job's.")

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
        specs, sources = [], {}
        for kernel in self.kernels:
            if not (targets := kernel.targets or self.targets):
                raise UsageError(f"the kernel '{kernel.name}' has no targets")
            if (digest := kernel.source_digest) is None:
                data = kernel.contents()
                sources[digest := digest_of(data)] = data
            specs += [ShardSpec(kernel.name, target, digest, kernel.options) for target in targets]
        named_by_digest = {spec.source for spec in specs if spec.source not in sources}
        sizes = cache.blob_sizes(named_by_digest) if named_by_digest else {}
        if unknown := named_by_digest - sizes.keys():
            raise UsageError(f"no source has the digest {min(unknown)}: send it to PUT /v1/blobs/{{sha256}} first")
        if max(sizes.values(), default=0) > MAX_SOURCE_BYTES:
            raise HTTPException(413, "a `source_digest` names a blob larger than the limit of 64 MiB for a source")
        return specs, sources


class LinksBody(KernelsBody):
    interface: Interface = Field(
        "farm", description="What the objects export: see the manual's pages on C and TensorFlow."
    )

    def shards(self, cache: Cache) -> tuple[list[ShardSpec], dict[str, bytes]]:
        specs, sources = super().shards(cache)
        return link_specs(specs, self.interface), sources
