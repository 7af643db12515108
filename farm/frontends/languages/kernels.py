"""Turns a file in another language than MLIR, with its keys and its targets, into a `Kernel` for each variant."""

import pkgutil
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

from farm.errors import UsageError
from farm.frontends.languages.front_end import FrontEnd, Keys, SourceFile
from farm.frontends.languages.variants import combinations, count_variants
from farm.shadowed_packages import own_packages
from farm.spec.kernels import (
    BadOption,
    Kernel,
    check_name,
    check_shard_count,
    check_source_size,
    parse_options,
    read_source,
    stem_of,
)
from workers.spec.languages import LANGUAGES, Language
from workers.spec.options import Options
from workers.spec.spelling import suggest
from workers.spec.targets import TARGETS


def language_of(path: PurePath | None, named: object = None) -> type[Language] | None:
    """Return the language that the user has `named`, or else the one that a file's suffix says. None means MLIR."""
    if not isinstance(named, str):
        return next((each for each in LANGUAGES.values() if path and path.suffix.lower() in each.suffixes), None)
    if named.lower() not in LANGUAGES:
        advice = suggest(named, LANGUAGES, f"The languages beside MLIR are {', '.join(LANGUAGES)}.")
        raise BadOption(f"unknown language {named[:80]!a}. {advice}", ("language",))
    return LANGUAGES[named.lower()]


def front_end_of(language: type[Language]) -> FrontEnd:
    with own_packages():
        front_end: FrontEnd = pkgutil.resolve_name(language.front_end)()
    return front_end


def count_shards(language: type[Language], keys: Mapping[str, Keys]) -> int:
    """Count one file's shards, given each target's keys, and read nothing. Raise if any of them is refused."""
    for target in keys:
        if refusal := language.refusal_of(TARGETS[target]):
            raise BadOption(f"{refusal}. Give it `targets` of its own, or -t, such as sm_80.", ("targets",))
    front_end = front_end_of(language)
    count = sum(count_variants(front_end, each) for each in keys.values())
    check_shard_count(count)
    return count


def kernels_in(
    language: type[Language],
    file: SourceFile,
    keys: Mapping[str, Keys],
    options: Mapping[str, Options],
    name: str | None = None,
) -> list[Kernel]:
    """Make the kernels of one file. `keys` and `options` are by target, and each kernel's name starts with `name`."""
    count_shards(language, keys)
    front_end, file_stem = front_end_of(language), stem_of(file.path) if file.path else "kernel"
    by_name: dict[str, dict[str, Keys]] = {}
    for target, of_target in front_end.completed(file, keys).items():
        stem = front_end.stem(file_stem, of_target) if name is None else name
        for variant_name, chosen in combinations(front_end, of_target, stem).items():
            by_name.setdefault(check_name(variant_name), {})[target] = chosen
    kernels = []
    for variant_name, variant in zip(by_name, front_end.variants(file, list(by_name.values())), strict=True):
        check_source_size(len(variant.source) + sum(map(len, variant.files.values())), file.label)
        shards = {at: options[at].model_copy(update={"language": each}) for at, each in variant.shards.items()}
        kernels.append(
            Kernel(
                variant_name,
                variant.source,
                shards,
                variant.origin,
                files=variant.files,
                client_side=variant.client_side,
            )
        )
    return kernels


def kernels_by_keywords(
    language: type[Language],
    source: Path | str | bytes,
    targets: Sequence[str],
    keywords: Mapping[str, Any],
    name: str | None = None,
    *,
    is_single: bool = False,
) -> list[Kernel]:
    """Do what `kernels_in` does where there is no manifest. `keywords` has the language's keys and the options."""
    front_end = front_end_of(language)
    keys: Keys = {key: value for key, value in keywords.items() if key in front_end.keys}
    options = parse_options({key: value for key, value in keywords.items() if key not in (*keys, "language")})
    if is_single:
        _check_single(count_variants(front_end, keys := front_end.for_one_kernel(keys)))
    if isinstance(source, Path):
        file = SourceFile(str(source), read_source(source), source)
    else:
        file = SourceFile("<source>", source.encode(errors="surrogatepass") if isinstance(source, str) else source)
    kernels = kernels_in(language, file, dict.fromkeys(targets, keys), dict.fromkeys(targets, options), name)
    if is_single:
        # The file itself may have had lists.
        _check_single(len(kernels))
    return kernels


def _check_single(count: int) -> None:
    if count > 1:
        raise UsageError(f"the lists multiply into {count:,} variants, and this builds one: use `farm build`")
