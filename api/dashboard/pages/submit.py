"""/submit, which starts a job from pasted or uploaded kernels, and the same form filled in from an earlier shard."""

import contextlib
import json
import re
from pathlib import PurePosixPath
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import RedirectResponse
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile

from api.dashboard.build_views import SHARD_PATH, BuildView, view_finders
from api.dashboard.ir_printer import IrPrinter
from api.dashboard.rendering import render
from api.dashboard.shell_commands import changed_options
from api.dashboard.visitors import MAX_FILES, CurrentVisitor, Visitor, read_form, text_of
from api.rest.request_models import EXAMPLE, target_names
from cache.entries import Cache
from cache.errors import MissingBlob
from cache.keys import DIGEST_PATTERN, digest_of
from farm.coordination.job_status import whole_job_id
from farm.coordination.jobs import QueueFull, Submission
from farm.errors import UsageError
from farm.inspection.builds import source_of
from farm.inspection.jobs import project_of
from farm.inspection.sources import binary_form
from farm.serving.service import Service
from farm.spec.kernels import MAX_SOURCE_BYTES, check_name, check_source_size, parse_options, stem_of
from farm.spec.projects import NO_PROJECT
from farm.spec.shards import ShardSpec
from farm.weights.files import WEIGHT_SUFFIXES
from workers.compiler.frontend.parse.file_kinds import kind_of_bytes
from workers.spec.options import Options
from workers.spec.targets import UnknownTarget, find_target
from workers.spec.weights import SuppliedTensor, has_table, table_of, with_table

# The form has a checkbox for each of these targets, labelled with a well-known model. Any other can be typed in.
_OFFERED = {
    "NVIDIA": {"sm_75": "T4", "sm_80": "A100", "sm_86": "A10", "sm_89": "L4", "sm_90": "H100", "sm_100": "B200"},
    "AMD": {"gfx90a": "MI200", "gfx942": "MI300", "gfx950": "MI350", "gfx1100": "RX 7900"},
    "CPU": {"x86-64-v3": "AVX2", "x86-64-v4": "AVX-512", "aarch64": "Arm"},
}
_TARGET_OF_MODEL = {model.upper(): target for targets in _OFFERED.values() for target, model in targets.items()}
# These options have a field of their own. Any other is given as JSON.
_OPTIONS = ("entry", "tile_sizes", "unroll_factors", "max_supported_rank", "enable_ftz", "index_64bit")
# In a longer text, a browser takes seconds over each keystroke.
_MAX_EDITED_CHARACTERS = 2**21
_MAX_OPTIONS_CHARACTERS = 2**16
# The printed form of a binary source has this in place of each constant that became a weight.
_EXTRACTED_CONSTANT = '"farm.weight"() {name = "constant.'


def router(service: Service, printer: IrPrinter) -> APIRouter:
    routes, database = APIRouter(), service.cache.database

    def page(request: Request, form: FormData, error: str | None = None, status: int = 200, note: str = "") -> Response:
        fields = ("name", "source", "other_targets", "other_options", "retry_of", "weights_of", *_OPTIONS)
        typed = {name: text_of(form, name) for name in fields}
        limits = {"max_bytes": MAX_SOURCE_BYTES, "max_files": MAX_FILES}
        shown: dict[str, Any] = {"typed": typed, "chosen": form.getlist("targets"), "offered": _OFFERED, **limits}
        has_options = any(typed[name] for name in (*_OPTIONS, "other_options"))
        return render(
            request,
            "submit.html",
            status=status,
            error=error,
            note=note,
            example=EXAMPLE,
            has_options=has_options,
            **shown,
        )

    def accept(request: Request, visitor: Visitor, form: FormData) -> Response:
        """Start the form's job and redirect to it, or show the form again with the error."""
        try:
            kernels, targets = _kernels(form, _earlier_table(service.cache, visitor, form)), _targets(form)
            options = _options(form)
            specs, sources = [], {}
            for name, source in kernels:
                sources[digest := digest_of(source)] = source
                specs += [ShardSpec(name, target, digest, options) for target in targets]
            # An edited shard goes into the earlier job's project, so that a miss is explained by that project's builds.
            earlier = whole_job_id(database, text_of(form, "retry_of"))
            project = project_of(database, earlier) if earlier else NO_PROJECT
            job = service.submit(Submission(specs, visitor.caller.name, project=project, retry_of=earlier), sources)
        except (UsageError, UnknownTarget, QueueFull) as error:
            return page(request, form, str(error), 429 if isinstance(error, QueueFull) else 422)
        return RedirectResponse(f"/jobs/{job}", 303)

    @routes.get("/submit")
    def blank(request: Request, _: CurrentVisitor) -> Response:
        return page(request, FormData([("targets", "sm_80"), ("targets", "gfx942")]))

    @routes.get(SHARD_PATH + "/edit")
    async def edit(
        request: Request, view: Annotated[BuildView, Depends(view_finders(service.cache)[SHARD_PATH])]
    ) -> Response:
        if not isinstance(view.build.options, Options):
            raise HTTPException(404, "a link cannot be edited: see the shards of its targets")
        if language := view.build.language:
            raise HTTPException(404, f"this form takes only MLIR, and the source is {language.title}")
        stored = await run_in_threadpool(source_of, service.cache, view.build)
        digest, source = stored or ("", b"")
        text = await printer.source(source) if stored else None
        note = ""
        if text is None:
            note = "its source is no longer in the cache, or cannot be read: paste or upload another"
        elif len(text) > _MAX_EDITED_CHARACTERS:
            text, note = "", "its source is too long to edit here: upload the edited file"
        elif binary_form(source) and _EXTRACTED_CONSTANT in text:
            text, note = "", "its text would lack the values of its constants: upload the edited file"
        elif binary := binary_form(source):
            note = f"it was submitted as {binary.name}. This is the same program as text"
        form = _filled_in(view, text or "", digest if has_table(source) else "")
        return await run_in_threadpool(page, request, form, note=note)

    @routes.post("/submit")
    async def submit(request: Request, visitor: CurrentVisitor) -> Response:
        visitor.require("submit")
        form = await read_form(request, visitor)
        try:
            return await run_in_threadpool(accept, request, visitor, form)
        finally:
            await form.close()

    return routes


def _filled_in(view: BuildView, source: str, weights_of: str) -> FormData:
    """Fill in the form from a shard. Other targets are ticked if their source, options and state match."""
    build, options = view.build, changed_options(view.build)
    targets = [
        each.target
        for each in view.all_targets
        if (each.source, each.state) == (build.source, build.state) and changed_options(each) == options
    ]
    fields = {"name": build.kernel, "source": source, "retry_of": build.job or "", "weights_of": weights_of}
    for name in options.keys() & _OPTIONS:
        value = options.pop(name)
        fields[name] = ",".join(map(str, value)) if isinstance(value, list) else str(value)
    if "device" in options:
        options["device"] = {name: value for name, value in options["device"].items() if value is not None}
    fields["other_options"] = json.dumps(options) if options else ""
    fields["other_targets"] = ", ".join(target for target in targets if target not in _TARGET_OF_MODEL.values())
    return FormData([*fields.items(), *(("targets", target) for target in targets)])


def _options(form: FormData) -> Options:
    text = text_of(form, "other_options").strip() or "{}"
    try:
        others = json.loads(text) if len(text) <= _MAX_OPTIONS_CHARACTERS else None
    except (ValueError, RecursionError):
        others = None
    if not isinstance(others, dict):
        raise UsageError('other options are a JSON object of up to 64 KiB, such as `{"emulate": true}`')
    return parse_options(others | {name: value for name in _OPTIONS if (value := text_of(form, name).strip())})


def _earlier_table(cache: Cache, visitor: Visitor, form: FormData) -> dict[str, SuppliedTensor]:
    """Return the table of the source that is being edited, so that the edited code keeps its weights."""
    if not (digest := text_of(form, "weights_of")):
        return {}
    visitor.require("read")
    if re.fullmatch(DIGEST_PATTERN, digest) and 0 < cache.blob_sizes([digest]).get(digest, 0) <= MAX_SOURCE_BYTES:
        with contextlib.suppress(MissingBlob, ValueError):
            return table_of(cache.read(digest))
    raise UsageError("the weights of the edited source are no longer in the cache: build it with `farm compile`")


def _kernels(form: FormData, table: dict[str, SuppliedTensor]) -> list[tuple[str, bytes]]:
    """Return the name and the source of each pasted or uploaded kernel. The pasted one gets this table of weights."""
    uploads = [each for each in form.getlist("files") if isinstance(each, UploadFile) and each.filename]
    if any(str(each.filename).endswith(WEIGHT_SUFFIXES) for each in uploads):
        raise UsageError("this form takes no weight files: build a model that has one with `farm compile --server`")
    # A browser sends a quote in a file's name as %22.
    kernels = [(stem_of(PurePosixPath(str(each.filename).replace("%22", '"'))), each.file.read()) for each in uploads]
    name = text_of(form, "name").strip()
    if (pasted := text_of(form, "source")).strip():
        # A browser sends every line's end as CR LF, whatever was pasted.
        kernels.insert(0, (name or "kernel", with_table(pasted.replace("\r\n", "\n").encode(), table)))
    elif name and len(kernels) > 1:
        raise UsageError("several files go by their own names: leave Name empty")
    elif name and kernels:
        kernels = [(name, kernels[0][1])]
    if not kernels:
        raise UsageError("paste a kernel, or choose a file")
    for name, source in kernels:
        if kind := kind_of_bytes(source):
            raise UsageError(f"'{check_name(name)}' is {kind.name}. {kind.advice}")
        check_source_size(len(source), f"'{check_name(name)}'")
    return kernels


def _targets(form: FormData) -> list[str]:
    given = [each for each in (*form.getlist("targets"), form.get("other_targets")) if isinstance(each, str)]
    targets = [find_target(_TARGET_OF_MODEL.get(name.upper(), name)).name for name in target_names(given)]
    if not targets:
        raise UsageError("pick at least one target")
    return list(dict.fromkeys(targets))
