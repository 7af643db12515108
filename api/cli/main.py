"""The `farm` command: registers every subcommand with Typer, and runs the one that is named."""

import importlib.metadata
import sys
from typing import Annotated

import typer

from api.cli.commands import (
    archives,
    build,
    fetch,
    jit,
    jobs,
    lookups,
    maintenance,
    pack_check,
    partition,
    run_kernel,
    serve,
    targets,
    tokens,
    tune,
)
from farm.deploy.exit_codes import exiting_on_errors

app = typer.Typer(
    help="Compile tensor kernels to GPU and CPU code, once.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    # TensorFlow spells these options with underscores.
    context_settings={
        "help_option_names": ["-h", "--help"],
        "token_normalize_func": lambda name: name.replace("_", "-"),
    },
)
app.command("compile")(build.compile_files)
app.command("build")(build.build_manifest)
app.command("tune")(tune.tune)
app.command("lookup")(lookups.lookup)
app.command("explain")(lookups.explain)
app.command("run")(run_kernel.run_kernel)
app.command("fetch")(fetch.fetch_locked)
app.command("jit")(jit.jit)
app.command("partition")(partition.partition)
app.command("targets")(targets.list_targets)
app.command("serve")(serve.serve)
app.command("jobs")(jobs.list_jobs)
app.command("cancel")(jobs.cancel)
app.add_typer(tokens.app, name="token")
maintenance.app.command("export")(archives.export_cache)
maintenance.app.command("import")(archives.import_cache)
app.add_typer(maintenance.app, name="cache")
app.command("pack-check")(pack_check.pack_check)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        print(f"kernel-farm {importlib.metadata.version('kernel-farm')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def run() -> None:
    # Typer inspects the parameters of every command before it runs one, so it is shown only the one that is named.
    if named := [command for command in app.registered_commands if [command.name] == sys.argv[1:2]]:
        app.registered_commands, app.registered_groups = named, []
    with exiting_on_errors():
        app(prog_name="farm")
