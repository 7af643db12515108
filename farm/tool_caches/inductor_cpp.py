"""Shares the output of the C++ compiler that Inductor runs.

A cached graph holds its CPU kernels as source, so after a hit Inductor would still compile them, a precompiled header,
and its probes of the vector instruction sets. It has no extension point for that. So this wraps the function that runs
a compiler's command line, much as ccache would, and puts off the header until some command misses.
"""

import contextvars
import functools
import hashlib
import os
import re
import shlex
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._inductor import codecache, config, cpp_builder

from farm.files.atomic_file import replace_file
from farm.tool_caches.machine import digest_of_parts, machine_kind
from farm.tool_caches.remote_store import RemoteStore

_run_compiler = cpp_builder.run_compile_cmd
_precompile_header = codecache._precompile_header
# Inductor names what it generates for `torch.compile` by a hash. AOTInductor's files have other endings.
_GENERATED_FILE = re.compile(r"/.*/c[a-z2-7]{51}(\.main|\.optimized)?\.(cpp|o)")
# The key cannot cover a file that a source reaches by a path of its own.
_OUTSIDE_FILE = re.compile(rb'#\s*include\s*["<](/|\.\.)|\.incbin')
_SEARCH_PATH_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "LD_RUN_PATH")
# This maps each word that stands for a precompiled header to the header's name and the function that builds it.
_deferred_headers: dict[str, tuple[str, Callable[[], str]]] = {}


def install(store: RemoteStore) -> None:
    cpp_builder.run_compile_cmd = functools.partial(_fetch_or_compile, store)
    codecache._precompile_header = _defer_header


def _defer_header(header: str, command: str, **options: Any) -> str:
    """Return a word to stand for a precompiled header in a command line, and build nothing yet."""
    build: Callable[[], str] = functools.partial(_precompile_header, header, command, **options)
    if options.get("aot_mode"):
        return build()
    # Inductor's settings are context variables, and the compiler may be run from another thread.
    settings = contextvars.copy_context()
    word = f"deferred-header-{digest_of_parts(header, command)}"
    _deferred_headers[word] = header, lambda: settings.copy().run(build)
    return word


def _fetch_or_compile(store: RemoteStore, cmd_line: str, cwd: str) -> None:
    words = shlex.split(cmd_line)
    name = _name_of_output(words) if config.fx_graph_remote_cache and not config.force_disable_caches else None
    if name and (binary := store.get(name)) is not None:
        replace_file(_output_of(words, cwd), binary)
        return
    _run_compiler(
        shlex.join(_deferred_headers[word][1]() if word in _deferred_headers else word for word in words), cwd
    )
    if name:
        store.put(name, _output_of(words, cwd).read_bytes())


def _output_of(words: list[str], cwd: str) -> Path:
    return Path(cwd, words[words.index("-o") + 1])


def _name_of_output(words: list[str]) -> str | None:
    """Return the name on the farm of a command's output, or None if it may read a file that the name cannot cover."""
    if "-o" not in words or not any(map(_GENERATED_FILE.fullmatch, words[: words.index("-o")])):
        return None
    output = words.index("-o") + 1
    arguments = [_portable(word) for word in (*words[1:output], *words[output + 1 :])]
    if None in arguments:
        return None
    # These versions stand for the contents of the compiler's, PyTorch's and Python's headers and libraries.
    versions = cpp_builder.get_compiler_version_info(words[0]), codecache.torch_key(), torch.version.git_version
    search_paths = [os.environ.get(variable) for variable in _SEARCH_PATH_VARIABLES]
    return f"inductor/{machine_kind()}/cpp/{digest_of_parts(arguments, versions, sys.version_info[:3], search_paths)}"


def _portable(word: str) -> str | None:
    """Return what a command's word means, wherever things are installed. A path that we do not know gives None."""
    if word in _deferred_headers:
        return _deferred_headers[word][0]
    if _GENERATED_FILE.fullmatch(word):
        contents = Path(word).read_bytes()
        return None if _OUTSIDE_FILE.search(contents) else hashlib.sha256(contents).hexdigest()
    if "/" not in word:
        return word
    flag, folder = word[:2], Path(word[2:])
    if flag in ("-I", "-L"):
        for name, root in _installed_folders().items():
            if folder.is_relative_to(root):
                return f"{flag}{name}/{folder.relative_to(root)}"
    return None


@functools.cache
def _installed_folders() -> dict[str, str]:
    return {
        "torch": str(Path(torch.__file__).parent),
        "python-headers": sysconfig.get_path("include"),
        "python-prefix-headers": sysconfig.get_path("include", scheme="posix_prefix"),
        "python-libraries": sysconfig.get_config_var("LIBDIR"),
    }
