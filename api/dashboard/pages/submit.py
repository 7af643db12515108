"""Starting a job from pasted or uploaded kernels."""

from pathlib import PurePosixPath
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import FormData, UploadFile

from api.dashboard.rendering import render
from api.dashboard.visits import MAX_FILES, Visit, Visiting, read_form, text_of
from api.rest.bodies import EXAMPLE, target_names
from cache.keys import digest_of
from farm.coordination.jobs import QueueFull, ShardSpec, Submission
from farm.errors import UsageError
from farm.kernels import MAX_SOURCE_BYTES, check_name, check_source_size, parse_options, stem_of
from farm.serving.service import Service
from workers.targets import UnknownTarget, find_target

_OFFERED = {
    "NVIDIA": {"sm_75": "T4", "sm_80": "A100", "sm_86": "A10", "sm_89": "L4", "sm_90": "H100", "sm_100": "B200"},
    "AMD": {"gfx90a": "MI200", "gfx942": "MI300", "gfx950": "MI350", "gfx1100": "RX 7900"},
    "CPU": {"x86-64-v3": "AVX2", "x86-64-v4": "AVX-512", "aarch64": "Arm"},
}
_BY_PRODUCT = {product.upper(): target for targets in _OFFERED.values() for target, product in targets.items()}
_OPTIONS = ("entry", "tile_sizes", "unroll_factors", "max_supported_rank", "enable_ftz", "index_64bit")


def router(service: Service) -> APIRouter:
    routes = APIRouter()

    def page(request: Request, form: FormData, error: str | None = None, status: int = 200) -> Response:
        typed = {name: text_of(form, name) for name in ("name", "source", "other_targets", *_OPTIONS)}
        limits = {"max_bytes": MAX_SOURCE_BYTES, "max_files": MAX_FILES}
        shown: dict[str, Any] = {"typed": typed, "chosen": form.getlist("targets"), "offered": _OFFERED, **limits}
        has_options = any(typed[name] for name in _OPTIONS)
        return render(
            request, "submit.html", status=status, error=error, example=EXAMPLE, has_options=has_options, **shown
        )

    def accept(request: Request, visit: Visit, form: FormData) -> Response:
        try:
            kernels, targets = _kernels(form), _targets(form)
            options = parse_options({name: value for name in _OPTIONS if (value := text_of(form, name).strip())})
            specs, sources = [], {}
            for name, source in kernels:
                sources[digest := digest_of(source)] = source
                specs += [ShardSpec(name, target, digest, options) for target in targets]
            job = service.submit(Submission(specs, visit.caller.name), sources)
        except (UsageError, UnknownTarget, QueueFull) as error:
            return page(request, form, str(error), 429 if isinstance(error, QueueFull) else 422)
        return RedirectResponse(f"/jobs/{job}", 303)

    @routes.get("/submit")
    def blank(request: Request, _: Visiting) -> Response:
        return page(request, FormData([("targets", "sm_80"), ("targets", "gfx942")]))

    @routes.post("/submit")
    async def submit(request: Request, visit: Visiting) -> Response:
        visit.require("submit")
        form = await read_form(request, visit)
        try:
            return await run_in_threadpool(accept, request, visit, form)
        finally:
            await form.close()

    return routes


def _kernels(form: FormData) -> list[tuple[str, bytes]]:
    uploads = [each for each in form.getlist("files") if isinstance(each, UploadFile) and each.filename]
    kernels = [(stem_of(PurePosixPath(str(each.filename).replace("%22", '"'))), each.file.read()) for each in uploads]
    name = text_of(form, "name").strip()
    if (pasted := text_of(form, "source")).strip():
        # A browser sends every line's end as CR LF, whatever was pasted.
        kernels.insert(0, (name or "kernel", pasted.replace("\r\n", "\n").encode()))
    elif name and len(kernels) > 1:
        raise UsageError("several files go by their own names: leave Name empty")
    elif name and kernels:
        kernels = [(name, kernels[0][1])]
    if not kernels:
        raise UsageError("paste a kernel, or choose a file")
    for name, source in kernels:
        check_source_size(len(source), f"'{check_name(name)}'")
    return kernels


def _targets(form: FormData) -> list[str]:
    named = [each for each in (*form.getlist("targets"), form.get("other_targets")) if isinstance(each, str)]
    if not (
        targets := list(
            dict.fromkeys(find_target(_BY_PRODUCT.get(name.upper(), name)).name for name in target_names(named))
        )
    ):
        raise UsageError("pick at least one target")
    return targets
