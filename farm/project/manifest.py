"""Reads a manifest, farm.toml, into kernels, each with its source and its options for every target.

Globs are expanded, templates are filled in for each type, the lists of other languages are multiplied, and graphs
with a `tier` are partitioned, which may start a compile process. `located_toml` reads the file, and gives each
error its line and column.
"""

import contextlib
import functools
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from farm.errors import UsageError
from farm.frontends.languages.front_end import Keys, SourceFile
from farm.frontends.languages.kernels import count_shards, front_end_of, kernels_in, language_of
from farm.frontends.source_files import load_bytes, load_file
from farm.project import templates
from farm.project.globs import matching_files
from farm.project.located_toml import LocatedToml
from farm.project.partition_folder import PartitionFiles, beside_kernels
from farm.project.partitioner import SIZE_KEYS, Partitioner, error_for, kernels_of, parse_partitioning
from farm.project.toml_positions import KeyPath
from farm.project.tuning_file import TuningFile, read_tuning, tuning_file_of
from farm.spec.kernels import (
    BadOption,
    Kernel,
    Origin,
    check_name,
    check_shard_count,
    parse_options,
    read_source,
    resolve_targets,
    stem_of,
)
from farm.spec.projects import check_project, default_project
from workers.spec.languages import Language
from workers.spec.messages import Failure, Partitioning
from workers.spec.options import Options
from workers.spec.spelling import suggest
from workers.spec.targets import TARGETS

_log = logging.getLogger(__name__)
_TOP_KEYS = ("project", "targets", "options", "kernel")
# The option `language` is made from the keys of a kernel's table.
_OPTION_KEYS = (*(name for name in Options.model_fields if name != "language"), "when")
_SOURCE_KEYS = ("source", "op", "weights", "language")
_KERNEL_KEYS = (*_SOURCE_KEYS, "name", "types", "output_types", "targets", "tier", *SIZE_KEYS, *_OPTION_KEYS)
# A table whose sources are in another language than MLIR has these, and the keys of that language.
_LANGUAGE_KEYS = ("source", "language", "name", "targets", *_OPTION_KEYS)

# A layer is a set of options, after the target or type that they are for, or None if for all. Later layers win.
Layer = tuple[str | None, Mapping[str, Any]]
# This is an input type and an output type, or None for a source that is not a template.
Types = tuple[str, str] | None


class Project(NamedTuple):
    name: str
    kernels: list[Kernel]
    # These hold what remains of each source that has a `tier`. Its clusters are among the kernels.
    graphs: list[PartitionFiles]
    # The kernels already have their entries from this file, which is beside the manifest and may not exist.
    tuning: TuningFile


def read_project(path: Path, targets: Sequence[str] = ()) -> Project:
    """Read a manifest, or the one in a folder. `targets`, if given, replace all of the manifest's own."""
    return _Manifest(manifest_file(path), resolve_targets(targets)).project()


def read_manifest(path: Path, targets: Sequence[str] = ()) -> list[Kernel]:
    """Return only the kernels of `read_project`."""
    return read_project(path, targets).kernels


def manifest_file(path: Path) -> Path:
    return path / "farm.toml" if path.is_dir() else path


class _Manifest:
    def __init__(self, path: Path, targets: list[str]) -> None:
        self._path = path
        self._forced_targets = targets
        self._toml = LocatedToml(path)
        self._read, self._source = functools.cache(read_source), functools.cache(load_file)
        self._options: dict[str, Options] = {}

    def project(self) -> Project:
        kernels: dict[str, Kernel] = {}
        graphs: list[PartitionFiles] = []
        with contextlib.closing(Partitioner()) as partitioner:
            for at, listed, partitioning in self._listed():
                parts = [listed]
                if partitioning:
                    parts, graph = _cut(listed, partitioning, partitioner)
                    graphs.append(graph)
                for kernel in parts:
                    self._add(kernels, kernel, at)
        with self._toml.at("kernel"):
            check_shard_count(sum(len(kernel.shards) for kernel in kernels.values()))
            if not kernels:
                raise UsageError("no op is in a cluster, so there is nothing to build. `farm partition` says why.")
        with self._toml.at("project"):
            name = check_project(self._toml.value(("project",), str) or default_project(self._path.parent))
        tuning = read_tuning(tuning_file_of(self._path), may_be_absent=True)
        if gone := sorted(tuning.kernel_names - kernels.keys()):
            others = f" and {len(gone) - 1:,} more" * (len(gone) > 1)
            _log.warning(
                "%s is stale: the manifest lacks %.200a%s. `farm tune` removes such entries.",
                tuning.path,
                gone[0],
                others,
            )
        return Project(name, list(map(tuning.applied_to, kernels.values())), graphs, tuning)

    def _listed(self) -> list[tuple[KeyPath, Kernel, Partitioning | None]]:
        """Return each kernel as the manifest lists it, before any is partitioned, with the path of its table."""
        self._toml.check_keys((), _TOP_KEYS)
        self._toml.check_keys(("options",), _OPTION_KEYS)
        common_layers, default_targets = self._layers(("options",)), self._targets(())
        with self._toml.at("kernel"):
            tables = self._toml.value(("kernel",), object)
            if not tables or not isinstance(tables, list):
                raise UsageError("the manifest lists no kernel. Add a [[kernel]] table, with double brackets.")

        # Everything is counted before any source is read, so that a job over the limit is refused at once.
        plans, shards = [], 0
        for index in range(len(tables)):
            at = ("kernel", index)
            language = self._language(at)
            known = (*_LANGUAGE_KEYS, *front_end_of(language).keys) if language else _KERNEL_KEYS
            self._toml.check_keys(at, known)
            with self._toml.at(*at):
                kernel_targets = self._targets(at) or default_targets
                if not kernel_targets:
                    raise UsageError('this kernel has no targets. Add `targets = ["sm_80"]` or give -t.')
                op, files = self._op_or_files(at)
                types = self._types(at, op, files)
                source_count = len(files) if op is None else 1
                if language:
                    shards += source_count * count_shards(language, self._keys(at, language, kernel_targets))
                else:
                    shards += source_count * len(types) * len(kernel_targets)
                check_shard_count(shards)
            plans.append((at, language, op, files, types, kernel_targets))

        # This only catches a repeated name, before any graph is partitioned.
        by_name: dict[str, Kernel] = {}
        listed: list[tuple[KeyPath, Kernel, Partitioning | None]] = []
        for at, language, op, files, types, kernel_targets in plans:
            layers, partitioning = [*common_layers, *self._layers(at, language)], self._partitioning(at, op)
            for pair in types:
                options = {target: self._options_for(layers, target, pair) for target in kernel_targets}
                for file in files if op is None else (None,):
                    if language and file:
                        made = self._variants(at, language, file, options)
                    else:
                        with self._toml.at(*at, "name"):
                            made = [self._kernel(at, op, file, pair, options)]
                    for kernel in made:
                        self._add(by_name, kernel, at)
                        listed.append((at, kernel, partitioning))
        return listed

    def _language(self, at: KeyPath) -> type[Language] | None:
        """Return the language of a table's sources, by its `language` or their suffixes. None means MLIR."""
        self._toml.value(at, dict)
        named, source = (self._toml.value((*at, key), str) for key in ("language", "source"))
        with self._toml.at(*at):
            language = language_of(pattern := Path(source or ""), named)
        # Only a wildcard in the suffix's place makes the files themselves decide.
        if language or not source or not re.search(r"[*?\[]", pattern.suffix or pattern.name):
            return language
        with self._toml.at(*at, "source"):
            language, *others = {language_of(file) for file in matching_files(self._path.parent, source)}
            if others:
                raise UsageError("these files are in several languages. Give each language a table of its own.")
            return language

    def _keys(self, at: KeyPath, language: type[Language], targets: Iterable[str]) -> dict[str, Keys]:
        """Return the language's own keys for each target. A table in a `when` merges with the kernel's, key by key."""
        own = front_end_of(language).keys
        keys = {
            target: {key: each for key, each in self._toml.value(at, dict).items() if key in own} for target in targets
        }
        for condition in self._toml.value((*at, "when"), dict) or {}:
            with self._toml.at(*at, "when", condition):
                merged = keys.get(_condition(condition), {})
            for key, value in self._toml.value((*at, "when", condition), dict).items():
                if key in own:
                    are_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
                    merged[key] = merged[key] | value if are_tables else value
        return dict(keys)

    def _variants(self, at: KeyPath, language: type[Language], path: Path, options: dict[str, Options]) -> list[Kernel]:
        with self._toml.at(*at, "source"):
            file = SourceFile(str(path), self._read(path), path, self._path.parent)
        with self._toml.at(*at):
            return kernels_in(
                language, file, self._keys(at, language, options), options, self._toml.value((*at, "name"), str)
            )

    def _options_for(self, layers: Sequence[Layer], target: str, types: Types) -> Options:
        """Return a shard's options. A library's thousands of shards have only a few, so each is checked just once."""
        values = _merged(layers, target, types)
        if (spelling := repr(values)) not in self._options:
            self._options[spelling] = parse_options(values)
        return self._options[spelling]

    def _add(self, kernels: dict[str, Kernel], kernel: Kernel, at: KeyPath) -> None:
        if kernels.setdefault(kernel.name, kernel) is not kernel:
            with self._toml.at(*at, "name"):
                raise UsageError(f"two kernels are named '{kernel.name}'. Give one its own `name`.")

    def _partitioning(self, at: KeyPath, op: str | None) -> Partitioning | None:
        table = self._toml.value(at, dict)
        given = {key: table[key] for key in ("tier", *SIZE_KEYS) if key in table}
        if not given:
            return None
        with self._toml.at(*at, first := next(iter(given))):
            if self._toml.value((*at, "tier"), str) is None:
                raise UsageError(f'`{first}` needs a `tier`. Add `tier = "all"`.')
            if op:
                raise UsageError("`tier` partitions a `source`, and an `op` has nothing to partition")
        with self._toml.at(*at):
            return parse_partitioning(given)

    def _targets(self, path: KeyPath) -> list[str]:
        """Return the targets of the table at `path`. They are checked even if the caller's replace them."""
        with self._toml.at(*path, "targets"):
            listed = resolve_targets(self._toml.names((*path, "targets")))
        return self._forced_targets or listed

    def _layers(self, path: KeyPath, language: type[Language] | None = None) -> list[Layer]:
        """Return the options in the table at `path`, and then those of each of its `when` tables."""
        table = self._toml.value(path, dict) or {}
        unconditional = {key: table[key] for key in table if key in _OPTION_KEYS and key != "when"}
        not_options = front_end_of(language).keys if language else ()
        layers: list[Layer] = [(None, unconditional)]
        # Each layer is parsed here only to check it, while an error can still be traced to its table.
        with self._toml.at(*path):
            parse_options(unconditional)
        for condition in self._toml.value((*path, "when"), dict) or {}:
            given = self._toml.value((*path, "when", condition), dict)
            values = {key: value for key, value in given.items() if key not in not_options}
            with self._toml.at(*path, "when", condition):
                if "language" in values:
                    raise BadOption("a kernel has one `language` for all its targets", ("language",))
                parse_options(values)
                layers.append((_condition(condition), values))
        return layers

    def _op_or_files(self, at: KeyPath) -> tuple[str | None, list[Path]]:
        """Return a table's `op` and no files, or else None and the files that its `source` matches."""
        op, source = (self._toml.value((*at, key), str) for key in ("op", "source"))
        if (op is None) == (source is None):
            raise UsageError("a kernel needs either `source` or `op`")
        if op is not None:
            with self._toml.at(*at, "op"):
                return templates.find_op(op), []
        with self._toml.at(*at, "source"):
            return None, matching_files(self._path.parent, source)

    def _types(self, at: KeyPath, op: str | None, files: Sequence[Path]) -> Sequence[Types]:
        """Return a table's pairs of input and output type. Without `types`, that is one None, for one kernel a file."""
        with self._toml.at(*at, "types"):
            inputs = [templates.find_type(name) for name in self._toml.names((*at, "types"))]
            if not inputs and (op or any(file.suffix == ".tmpl" for file in files)):
                raise UsageError('an `op` or a template needs its types. Add `types = ["f32"]`.')
        with self._toml.at(*at, "output_types"):
            outputs = [templates.find_type(name) for name in self._toml.names((*at, "output_types"))]
            if not outputs:
                outputs = [templates.output_type_of(op, each) if op else each for each in inputs]
            if len(outputs) == 1 and inputs:
                outputs *= len(inputs)
            if len(outputs) != len(inputs):
                raise UsageError(f"{len(outputs)} output types for {len(inputs)} types. Give one, or one for each.")
        return list(zip(inputs, outputs, strict=True)) or [None]

    def _kernel(
        self, at: KeyPath, op: str | None, file: Path | None, types: Types, options: dict[str, Options]
    ) -> Kernel:
        given = self._toml.value((*at, "name"), str)
        stem = stem_of(file) if file else templates.snake_case(op or "")
        name = check_name("_".join([stem if given is None else given, *(types or ())]))
        weights = self._weights(at)
        if not file:
            assert op and types
            origin = Origin(str(self._path), self._toml.contents, lambda *_: self._toml.position_of((*at, "op")))
            return Kernel(name, templates.fill(templates.template_for(op), *types), options, origin)
        with self._toml.at(*at, "weights" if weights else "source"):
            is_graph = self._toml.value((*at, "tier"), str) is not None
            if not types and not is_graph:
                return self._source(file, weights).kernel(name, options)
            origin = Origin(str(file), code := self._read(file))
            if types:
                origin = Origin(str(file), code, functools.partial(templates.locate_in_template, code, *types))
                code = templates.fill(code, *types)
            # A graph keeps its constants, since the partitioner writes them into the clusters and the rest.
            if is_graph:
                return Kernel(name, code, options, origin)
            return load_bytes(code, str(file), weights, file).kernel(name, options, origin)

    def _weights(self, at: KeyPath) -> tuple[Path, ...] | None:
        """Return the weight files that a table names, or None if it leaves them to be found."""
        path = (*at, "weights")
        if (given := self._toml.value(path, str, list)) is None:
            return None
        names = [given] if isinstance(given, str) else [self._toml.value((*path, n), str) for n in range(len(given))]
        with self._toml.at(*path):
            if self._toml.value(at, dict).keys() & {"op", "tier"}:
                raise UsageError("`weights` is for a `source` without a `tier`")
            return tuple(file for name in names for file in matching_files(self._path.parent, name))


def _cut(graph: Kernel, settings: Partitioning, partitioner: Partitioner) -> tuple[list[Kernel], PartitionFiles]:
    """Partition a graph. Return its clusters as kernels, and the files that describe what remains."""
    outcome = partitioner.partition(graph.name, graph.source, settings)
    if not isinstance(outcome, Failure):
        return kernels_of(graph, outcome), beside_kernels(graph.name, outcome)
    if outcome.stage != "parse":
        raise error_for(outcome, graph.origin)
    # A graph that does not parse fails again as a kernel, where it is reported like any other and the rest is built.
    return [graph], beside_kernels(graph.name, None)


def _condition(name: str) -> str:
    """Resolve the key of a `when` table to a type or a target."""
    with contextlib.suppress(UsageError):
        return templates.find_type(name)
    with contextlib.suppress(UsageError, ValueError):
        (target,) = resolve_targets(name)
        return target
    advice = suggest(name, [*TARGETS, "host", *templates.TYPES], "`farm targets` lists the targets.")
    raise UsageError(f"`when` takes a target or a type, and '{name}' is neither. {advice}")


def _merged(layers: Sequence[Layer], target: str, types: Types) -> dict[str, Any]:
    """Merge the layers that apply to a target and an input type. Their `device` tables merge key by key."""
    input_type = types[0] if types else None
    values: dict[str, Any] = {}
    for condition, layer in layers:
        if condition in (None, target, input_type):
            values |= {**layer, "device": values.get("device", {}) | layer.get("device", {})}
    return values
