"""Finds the entries through which purged code would be served again.

    plan, host code, kernels --assembly--> program --weights--> an entry for each set of weights --> links

Each arrow copies code, and the pieces on the left are in the namespace `intermediate`.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Text, select, type_coerce

from cache.index.bulk import among
from cache.index.schema import entries, entry_details
from cache.keys import key_of
from cache.records import FARM, INTERMEDIATE

_LINK = "link"
_PARTS_TEXT = type_coerce(entry_details.c.parts, Text)
_PARTS = select(entries.c.key, entry_details.c.parts).join(entry_details)


def with_copies(
    connection: Connection, matched: Collection[str], keys: Collection[str], workers: Collection[str]
) -> list[str]:
    """Return the `matched` keys and those that must go with them, for a purge that names these keys and workers.

    What others are made from comes first, so that a build which runs meanwhile cannot copy it again.
    """
    chosen, pieces = dict.fromkeys(matched), set[str]()
    if not keys and not workers:
        # A toolchain or a namespace is the same for all copies. Only links have a toolchain of their own.
        return [*chosen, *_links(connection, _parts_of_results(connection, chosen)) - chosen.keys()]
    listing = select(entry_details.c.key, entry_details.c.pieces).where(entry_details.c.pieces.is_not(None))
    models: dict[str, Mapping[str, str | None]] = dict(connection.execute(listing).all())
    named = set(keys)
    for key, of_model in models.items():
        if any(piece in named or _is_among(worker, workers) for piece, worker in of_model.items()):
            chosen[key] = None
    results = _parts_of_results(connection, chosen)
    programs = {key: _program_key(parts) for key, parts in results.items()}
    bound = connection.execute(_PARTS.where(entries.c.namespace == FARM, _PARTS_TEXT.contains('"weights"')))
    purged_programs = set(programs.values())
    programs |= {key: program for key, parts in bound if (program := _program_key(parts)) in purged_programs}
    # Whoever names a model's key does not say which of its pieces is bad.
    named_programs = {programs[key] for key in named if key in programs}
    for key in named_programs | {key for key, program in programs.items() if program in named_programs}:
        pieces.update(models.get(key, ()))
    pieces |= _possible_pieces(connection, [key for key in named if key in results and key not in models])
    pieces |= chosen.keys() - results.keys()
    return list(dict.fromkeys([*pieces, *programs.values(), *programs, *_links(connection, results)]))


def _is_among(worker: str | None, names: Collection[str]) -> bool:
    return bool(worker) and any(f"{worker}:".startswith(f"{name}:") for name in names)


def _program_key(parts: Mapping[str, str]) -> str:
    return key_of({name: part for name, part in parts.items() if name != "weights"})


def _parts_of_results(connection: Connection, keys: Collection[str]) -> dict[str, dict[str, str]]:
    return dict(connection.execute(_PARTS.where(among(entries.c.key, keys), entries.c.namespace == FARM)).all())


def _links(connection: Connection, results: Mapping[str, Mapping[str, str]]) -> set[str]:
    """Return the links that have one of these results' programs as a member, for that result's target."""
    if not (members := {(parts.get("ir"), parts.get("target")) for parts in results.values()}):
        return set()
    rows = connection.execute(_PARTS.add_columns(entry_details.c.metadata).where(_PARTS_TEXT.contains(f'"{_LINK}"')))
    return {
        key
        for key, parts, metadata in rows
        if parts.get("target") == _LINK
        and any((parts["ir"], target) in members for target in metadata["options"]["members"])
    }


def _possible_pieces(connection: Connection, keys: Sequence[str]) -> set[str]:
    """Return all the pieces for the targets of those entries that may be models, but whose history is unknown.

    An archive and a rebuilt index do not say what an entry was made of.
    """
    unknown = _PARTS.add_columns(entry_details.c.metadata).where(
        among(entries.c.key, keys), entry_details.c.kernels.is_(None), entry_details.c.peak_memory.is_(None)
    )
    settings = {_settings(parts) for _, parts, metadata in connection.execute(unknown) if _may_be_model(metadata)}
    rows = connection.execute(_PARTS.where(entries.c.namespace == INTERMEDIATE)).all() if settings else ()
    return {key for key, parts in rows if _settings(parts) in settings}


def _settings(parts: Mapping[str, str]) -> tuple[str | None, str | None]:
    return parts.get("target"), parts.get("toolchain")


def _may_be_model(metadata: Mapping[str, Any]) -> bool:
    """A model has at least three kernels, but a CPU's are not listed."""
    return len(metadata.get("device_functions", ())) not in (1, 2)
