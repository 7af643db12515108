"""The pages under a build's /stages/: its source, and its IR after each stage of the compiler."""

from collections.abc import Callable
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from fastapi.responses import PlainTextResponse
from starlette.concurrency import run_in_threadpool

from api.dashboard.build_views import BuildView, view_finders
from api.dashboard.highlighting import listing
from api.dashboard.ir_printer import IrPrinter
from api.dashboard.rendering import HEADERS, render
from farm.inspection.builds import source_of
from farm.inspection.sources import BinaryForm, binary_form
from farm.inspection.stages import Dump, Stages
from farm.serving.service import Service
from workers.spec.options import Options
from workers.spec.targets import TARGETS
from workers.spec.toolchain import installed_toolchains

# This last stage of a model only joins objects, so it has a time but no IR.
_ASSEMBLY = "assembly"


def router(service: Service, printer: IrPrinter) -> APIRouter:
    routes = APIRouter()

    def add_route(path: str, find: Callable[..., BuildView]) -> None:
        @routes.get(path + "/stages/{name}")
        async def stage(
            request: Request,
            view: Annotated[BuildView, Depends(find)],
            name: str,
            plain: bool = False,
            nearest: bool = False,
        ) -> Response:
            """Show the stage of this name, or `source`, or `last`. With `plain`, send the text alone.

            With `nearest`, a stage that this target lacks gives the last one, so that switching targets always works.
            """
            if not isinstance((build := view.build).options, Options):
                raise HTTPException(404, "a link has no stages of its own: see those of its targets")
            if not (stored := await run_in_threadpool(source_of, service.cache, build)):
                raise HTTPException(404, "its source is not in the cache, so its stages cannot be made")
            digest, source = stored
            # The source page uses only stages that are already in memory. So it shows at once, even for a kernel that
            # hangs the compiler.
            stages = printer.recall(digest, build.target, build.options)
            if name == "source":
                text = await printer.source(source)
                dump = (
                    None
                    if text is None
                    else Dump(f"source.{build.language.source_suffix if build.language else 'mlir'}", text)
                )
            else:
                stages = await printer.stages(build.target, build.options, digest, source)
                if name not in stages.dumps and (nearest or name == "last"):
                    final = TARGETS[build.target].backend.final_stage
                    name = final if final in stages.dumps else next(reversed(stages.dumps), name)
                # If compiling failed, the page is shown all the same, with the failure in place of the missing stage.
                if not (dump := stages.dumps.get(name)) and (plain or not stages.failure):
                    raise HTTPException(404, f"this build has no such stage for {build.target}")
            if dump and plain:
                return PlainTextResponse(dump.text, headers=HEADERS)
            return await run_in_threadpool(_page, request, view, name, dump, stages, binary_form(source))

    for path, find in view_finders(service.cache).items():
        add_route(path, find)
    return routes


def _page(
    request: Request, view: BuildView, name: str, dump: Dump | None, stages: Stages | None, binary: BinaryForm | None
) -> Response:
    entry = view.build.entry
    timed = entry.stage_seconds if entry and entry.stage_seconds else ["parse"]
    return render(
        request,
        "stages.html",
        view=view,
        build=view.build,
        stage=name,
        is_final=name == TARGETS[view.build.target].backend.final_stage,
        names=list(stages.dumps) if stages else [name for name in timed if name != _ASSEMBLY],
        dump=dump,
        binary=binary,
        code=dump and listing(dump.text, dump.file_name.rpartition(".")[2]),
        failure=stages and stages.failure,
        has_other_tools=entry and entry.toolchain not in installed_toolchains([view.build.target]),
    )
