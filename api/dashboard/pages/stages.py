"""A build's source, and its IR after each stage."""

from collections.abc import Callable
from typing import Annotated

import anyio
from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.concurrency import run_in_threadpool

from api.dashboard.highlighting import is_text, listing
from api.dashboard.rendering import HEADERS, render
from api.dashboard.subjects import Subject, finders
from farm.inspection.builds import source_of
from farm.inspection.stages import FINAL_CODE, Dump, StageMaker, Stages
from farm.serving.service import Service
from workers.options import Options
from workers.targets import TARGETS
from workers.toolchain import toolchain_digest

_MAX_WAITING = 8


def router(service: Service) -> APIRouter:
    routes, maker = APIRouter(), StageMaker(service.parser)
    # The server has two compile processes of its own, and one must stay free for keys.
    one_at_a_time = anyio.CapacityLimiter(1)

    async def stages_of(target: str, options: Options, digest: str, source: bytes) -> Stages:
        if known := maker.recall(digest, target, options):
            return known
        if one_at_a_time.statistics().tasks_waiting >= _MAX_WAITING:
            raise HTTPException(503, "the server is making the IR of several other kernels")
        return await anyio.to_thread.run_sync(maker.make, digest, target, options, source, limiter=one_at_a_time)

    def add_route(path: str, find: Callable[..., Subject]) -> None:
        @routes.get(path + "/stages/{name}")
        async def stage(
            request: Request,
            subject: Annotated[Subject, Depends(find)],
            name: str,
            plain: bool = False,
            nearest: bool = False,
        ) -> Response:
            if not isinstance((build := subject.build).options, Options):
                raise HTTPException(404, "a link has no stages of its own: see those of its targets")
            if not (found := await run_in_threadpool(source_of, service.cache, build)):
                raise HTTPException(404, "its source is not in the cache, so its stages cannot be made")
            # The source shows at once, and that of a kernel which hangs the compiler shows at all.
            stages = maker.recall(found[0], build.target, build.options)
            if name == "source":
                text = found[1].decode("utf-8-sig", "replace") if is_text(found[1]) else "// It is not UTF-8 text."
                dump: Dump | None = Dump("source.mlir", text)
            else:
                stages = await stages_of(build.target, build.options, *found)
                if name not in stages.dumps and (nearest or name == "last"):
                    final = FINAL_CODE[TARGETS[build.target].kind][0]
                    name = final if final in stages.dumps else next(reversed(stages.dumps), name)
                if not (dump := stages.dumps.get(name)) and (plain or not stages.failure):
                    raise HTTPException(404, f"this build has no such stage for {build.target}")
            if dump and plain:
                return PlainTextResponse(dump.text, headers=HEADERS)
            return await run_in_threadpool(_page, request, subject, name, dump, stages)

    for path, find in finders(service.cache).items():
        add_route(path, find)
    return routes


def _page(request: Request, subject: Subject, name: str, dump: Dump | None, stages: Stages | None) -> Response:
    entry = subject.build.entry
    return render(
        request,
        "stages.html",
        subject=subject,
        build=subject.build,
        stage=name,
        is_final=name == FINAL_CODE[TARGETS[subject.build.target].kind][0],
        names=list(stages.dumps if stages else (entry and entry.stage_seconds) or ["parse"]),
        dump=dump,
        code=dump and listing(dump.text, dump.file_name.rpartition(".")[2]),
        failure=stages and stages.failure,
        has_other_tools=entry and entry.toolchain != toolchain_digest(TARGETS[subject.build.target].kind),
    )
