"""The page of one build, at /jobs/ID/shards/N or /cache/KEY, and the downloads that it links to.

It shows the build's files, its stages' times, its use of the GPU's resources, and why it missed the cache or failed.
A model's page also lists its kernels and its weights.
"""

import contextlib
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Path, Request, Response
from fastapi.responses import RedirectResponse

from api.dashboard import shell_commands
from api.dashboard.build_views import ENTRY_PATH, NO_ENTRY, SHARD_PATH, BuildView, view_finders
from api.dashboard.downloads import Download
from api.dashboard.highlighting import excerpt, is_text, listing
from api.dashboard.model_tables import MAX_ROWS, File, kernel_rows, weight_rows
from api.dashboard.parameters import SearchText
from api.dashboard.rendering import link, render
from api.dashboard.visitors import CurrentVisitor, Visitor, own_url
from api.rest.routes.blobs import Sha256
from cache.entries import Cache
from cache.errors import MissingBlob
from cache.namespaces import Blob
from cache.records import FARM, INTERMEDIATE
from farm.inspection.builds import Build, EntryDetails, entry_row, source_of, why_it_missed
from farm.inspection.search import MIN_DIGITS, piece_name
from farm.inspection.sources import binary_form, suffix_of
from farm.runtime.artifact_folder import SUFFIXES
from farm.serving.service import Service
from farm.serving.tokens import ANYBODY
from workers.spec.links import LINK_FILES, Link
from workers.spec.occupancy import estimate_occupancy
from workers.spec.targets import TARGETS
from workers.spec.weights import ARTIFACT_PREFIX, code_of, has_table

_MAX_FUNCTIONS = 50
_KeyOrStart = Annotated[str, Path(pattern=rf"^[0-9a-f]{{{MIN_DIGITS},64}}$")]


def router(service: Service) -> APIRouter:
    routes, cache = APIRouter(), service.cache
    find = view_finders(cache)

    def show(request: Request, visitor: Visitor, view: BuildView) -> Response:
        build, failure = view.build, view.build.failure
        is_waiting = build.state in ("queued", "running")
        if isinstance(build.options, Link):
            files = _linked_files(build.options, build.entry) if build.entry else []
            weights: dict[str, Any] = {"weights": weight_rows(build), "max_rows": MAX_ROWS}
            return render(request, "link.html", is_live=is_waiting, view=view, build=build, files=files, **weights)
        source = None if is_waiting else source_of(cache, build)
        source_digest, source_bytes = source or ("", b"")
        has_missed = build.job and build.state in ("compiled", "failed")
        around_error, language = None, build.language
        if (
            source
            and failure
            and failure.line
            and (code := _failing_text(cache, build, source_bytes))
            and is_text(code)
        ):
            around_error = excerpt(
                code, failure.line, failure.column or 1, language.source_suffix if language else "mlir"
            )
        needs_token = visitor.caller is not ANYBODY
        return render(
            request,
            "build.html",
            is_live=any(each.state in ("queued", "running") for each in view.all_targets),
            view=view,
            build=build,
            has_source=bool(source),
            excerpt=around_error,
            # Another language's source does not build without its settings and its other files.
            command=source
            and not language
            and shell_commands.reproduction(
                build, source_digest, own_url(request), needs_token=needs_token, suffix=suffix_of(source_bytes)
            ),
            edit_link=build.job and source and not language and visitor.caller.may("submit") and f"{view.link()}/edit",
            flags=shell_commands.option_flags(build),
            miss=why_it_missed(cache, service.lookup_forms, build) if has_missed else None,
            listing=listing,
            kernels=kernel_rows(cache, build, source),
            weights=weight_rows(build),
            max_rows=MAX_ROWS,
            has_table=has_table(source_bytes),
            # A binary source has no lines, and its text is printed anew.
            has_lines=bool(source) and not binary_form(source_bytes),
            files=_files(build, source),
            backend=TARGETS[build.target].backend,
            resources=_resources(view.all_targets) if build.functions else {},
            more_functions=len(build.functions[_MAX_FUNCTIONS:]),
        )

    @routes.get(SHARD_PATH)
    def shard(
        request: Request, visitor: CurrentVisitor, view: Annotated[BuildView, Depends(find[SHARD_PATH])]
    ) -> Response:
        return show(request, visitor, view)

    @routes.get(ENTRY_PATH)
    def entry(request: Request, visitor: CurrentVisitor, key: _KeyOrStart, kernel: SearchText = "") -> Response:
        # A whole key has 64 digits. Fewer are the start of one, which is searched for.
        if len(key) < 64:
            return RedirectResponse(link("/cache", q=key), 303)
        if not (row := entry_row(cache, key)):
            raise HTTPException(404, NO_ENTRY)
        if row.namespace == FARM:
            return show(request, visitor, find[ENTRY_PATH](visitor, key, kernel))
        files = [File(digest[:12], digest, size) for digest, size in row.sizes.items()]
        piece = piece_name(row.parts) if row.namespace == INTERMEDIATE else None
        return render(request, "tool_entry.html", entry=row, files=files, piece=piece)

    @routes.get("/files/{digest}/{name}")
    def download(_: CurrentVisitor, digest: Sha256, name: str) -> Response:
        if (size := cache.blob_sizes([digest]).get(digest)) is None:
            raise HTTPException(404, "that file is no longer in the cache")
        return Download(service.blobs, Blob(digest, size))

    return routes


def _failing_text(cache: Cache, build: Build, source: bytes) -> bytes | None:
    """Return the source, or the included file that the failure is in if that is still here."""
    if not (build.failure and build.failure.file):
        return code_of(source)
    if build.language and (digest := build.language.files.get(build.failure.file)):
        with contextlib.suppress(MissingBlob):
            return cache.read(digest)
    return None


def _files(build: Build, source: tuple[str, bytes] | None) -> list[File]:
    """List a build's artifacts, and its source if that is given, as its digest and its bytes."""
    files = []
    if build.entry:
        for name, digest in _without_weights(build.entry).items():
            ending = "host.so" if name == "host" else f"{build.target}.{SUFFIXES[name]}"
            files.append(File(f"{build.kernel}.{ending}", digest, build.entry.sizes[digest]))
    if source:
        digest, contents = source
        suffix = build.language.source_suffix if build.language else suffix_of(contents)
        files.append(File(f"{build.kernel}.{suffix}", digest, len(contents)))
    return files


def _linked_files(linked: Link, entry: EntryDetails) -> list[File]:
    return [
        File(LINK_FILES[name].format(linked.identifier or "kernel"), digest, entry.sizes[digest])
        for name, digest in _without_weights(entry).items()
    ]


def _without_weights(entry: EntryDetails) -> dict[str, str]:
    return {name: digest for name, digest in entry.artifacts.items() if not name.startswith(ARTIFACT_PREFIX)}


def _resources(all_targets: list[Build]) -> dict[str, dict[str, dict[str, Any]]]:
    """Return the registers, shared memory and occupancy of each device function, by its name and then by target."""
    by_function: dict[str, dict[str, dict[str, Any]]] = {}
    for build in all_targets:
        for function in map(dict, build.functions[:_MAX_FUNCTIONS]):
            # All of a Triton kernel's shared memory is dynamic.
            if function["shared_memory"] is not None:
                function["shared_memory"] += function.get("dynamic_shared_memory", 0)
            figures = (function[name] for name in ("block_size", "registers", "shared_memory"))
            is_assembled = function["registers"] is not None and function["block_size"] is not None
            occupancy = estimate_occupancy(TARGETS[build.target], *figures) if is_assembled else None
            by_function.setdefault(function["name"], {})[build.target] = {**function, "occupancy": occupancy}
    return by_function
