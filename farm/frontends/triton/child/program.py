"""Imports the user's file as if on a machine with the target GPU, finds a function in it, and answers for it."""

import contextlib
import functools
import importlib.util
import itertools
import os
import re
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import triton
from triton import knobs
from triton.backends.compiler import GPUTarget
from triton.compiler.code_generator import CodeGenerator
from triton.runtime import Autotuner, JITFunction, KernelInterface, cache
from triton.runtime.jit import JITCallable

from farm.frontends.triton.child.dependencies import Recorder, is_installed, site_folders
from farm.frontends.triton.child.stand_ins import Driver, Mistake, layers_of
from farm.frontends.triton.child.tracing import InvalidIr, Tracing, plain

_IMPORT_HINT = 'The file is imported, with no GPU. Put code that runs kernels under `if __name__ == "__main__":`.'


class Program:
    def __init__(
        self,
        recorder: Recorder,
        path: str,
        root: str,
        folders: Sequence[str],
        has_absolute_paths: bool,
        ignored_knobs: str,
        options: Sequence[str],
    ) -> None:
        """`root` is the project's folder, `folders` go on Python's path, and `options` are those that workers take."""
        self._recorder, self._path, self._root, self._folders = recorder, Path(path), Path(root), folders
        self._ignored_knobs = ignored_knobs
        self._driver = Driver()
        self._tracing = Tracing(self._driver, recorder, options)
        # This maps the name of each file in the IR's locations and in errors to its path.
        self._files: dict[str, str] = {}
        self._name_of = functools.cache(str if has_absolute_paths else self._relative)
        triton.runtime.driver.set_active(self._driver)
        # Triton's own library of functions, such as `tl.sum`, is in the locations too.
        JITCallable.file_name = property(lambda each: self._named(each.fn.__code__.co_filename), lambda *_: None)

    def answer(self, ask: str, target: Sequence[Any] = (), function: str | None = None, **more: Any) -> dict[str, Any]:
        if ask == "installation":
            return {"digest": cache.triton_key()}
        if not self._driver.switch_to(GPUTarget(*target)):
            return {"is_bound": True}
        if isinstance(module := self._module, BaseException):
            hint = "" if isinstance(module, SyntaxError | ImportError) else _IMPORT_HINT
            return {"error": self._error(module) | {"hint": hint}, "files": self._files}
        try:
            name, kernel = _find(module, function, self._path)
            if ask == "describe":
                return _describe(name, kernel)
            return self._tracing.trace(kernel, vars(module), **more) | {"files": self._files}
        except Mistake as mistake:
            return {"mistake": mistake.args}
        except InvalidIr as invalid:
            return {"error": {"message": str(invalid.__cause__)[:2000]}, "log": str(invalid), "files": self._files}
        except Exception as error:
            return {"error": self._error(error), "files": self._files}

    @functools.cached_property
    def _module(self) -> ModuleType | BaseException:
        """Import the file, as a part of its package if it is in one."""
        packages = list(itertools.takewhile(lambda each: (each / "__init__.py").exists(), self._path.parents))
        sys.path[:0] = [str(self._path.parents[len(packages)]), *self._folders, str(self._root)]
        sys.argv[:] = [str(self._path)]
        parts = [*(each.name for each in reversed(packages)), self._path.stem]
        name = ".".join(parts).removesuffix(".__init__")
        try:
            if packages and all(map(str.isidentifier, parts)):
                return importlib.import_module(name)
            # A file may have a name that cannot be imported, or that of a module which has been.
            spec = importlib.util.spec_from_file_location(name + "_" * (name in sys.modules), self._path)
            if not (spec and spec.loader):
                raise ImportError("the name of a Python file ends in .py")
            sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        except BaseException as error:
            return error
        finally:
            self._undo_knobs()
        return module

    def _undo_knobs(self) -> None:
        """Forget what the program has set that workers ignore, or Triton's cache would promise code that has it."""
        with self._recorder.paused():
            for name in [name for name in os.environ if re.fullmatch(self._ignored_knobs, name)]:
                del os.environ[name]
            for group in (knobs.nvidia, knobs.amd, knobs.runtime):
                group.reset()
            knobs.compilation.instrumentation_mode, knobs.compilation.fpsan_homomorphic_casts = "", False
            knobs.runtime.jit_cache_hook = knobs.runtime.add_stages_inspection_hook = None

    def _named(self, path: str) -> str:
        self._files[name := self._name_of(path)] = path
        return name

    def _relative(self, path: str) -> str:
        """Name a file in a way that depends neither on where the project is, nor on where Triton is installed."""
        for folder in (*site_folders(), str(self._root), *sys.path):
            if Path(path).is_relative_to(folder):
                return str(Path(path).relative_to(folder))
        return os.path.relpath(path, self._root)

    def _error(self, error: BaseException) -> dict[str, Any]:
        """Describe the innermost cause of an error, at the innermost place that is not in Triton itself."""
        message, place = "", {}
        for each in _causes(error):
            if isinstance(each, triton.CompilationError):
                message = each.error_message or message or type(each).__name__
                if type(each).__name__ == "CompileTimeAssertionFailure":
                    message = f"a static assertion failed: {each.error_message or ''}".removesuffix(": ")
            else:
                message = f"{type(each).__name__}: {each.msg if isinstance(each, SyntaxError) else each}"
            for path, line, column in _places(each):
                if path.startswith("/") and (path == str(self._path) or not _is_foreign(path, each)):
                    place = {"file": self._named(path), "line": line or None, "column": column or None}
        return {"message": message[:2000], **place}


def _is_foreign(path: str, error: BaseException) -> bool:
    """A kernel's error may lie in an installed package of kernels, but any other is the caller's to correct."""
    own = (Path(triton.__file__).parent, Path(__file__).parent)
    is_of_kernel = isinstance(error, triton.CompilationError)
    return any(map(Path(path).is_relative_to, own)) or (is_installed(path) and not is_of_kernel)


def _causes(error: BaseException) -> list[BaseException]:
    """Triton wraps a callee's error in one for each call. Any other chain is for the user's own eyes."""
    chain = [error]
    while isinstance(chain[-1], triton.CompilationError) and (cause := chain[-1].__cause__):
        chain.append(cause)
    return chain


def _places(error: BaseException) -> list[tuple[str, int | None, int | None]]:
    """List the files, lines and columns that an error has passed through, the innermost last."""
    frames = list(traceback.walk_tb(error.__traceback__))
    if isinstance(error, triton.CompilationError):
        # The error has a position in its function's text only. The code generator that raised it knows the rest.
        selves = (frame.f_locals.get("self") for frame, _ in reversed(frames))
        generator = next((each for each in selves if isinstance(each, CodeGenerator)), None)
        if not generator:
            return []
        line, column = getattr(error.node, "lineno", 1), getattr(error.node, "col_offset", 0)
        return [(generator.jit_fn.fn.__code__.co_filename, generator.begin_line + line, generator.begin_col + column)]
    places = [(frame.f_code.co_filename, line, None) for frame, line in frames]
    return (
        [*places, (error.filename or "", error.lineno, error.offset)] if isinstance(error, SyntaxError) else [*places]
    )


def _find(module: ModuleType, name: str | None, path: Path) -> tuple[str, Any]:
    """Return the named kernel. Without a name, that is the file's only one, or the one that is named as the file is."""
    kernels = [key for key, each in vars(module).items() if isinstance(each, KernelInterface)]
    if name is None:
        own = [key for key in kernels if layers_of(getattr(module, key))[-1].__module__ == module.__name__]
        name = own[0] if len(own) == 1 else path.stem if path.stem in kernels else None
    with contextlib.suppress(AttributeError):
        kernel = functools.reduce(getattr, (name or "").split("."), module)
        if isinstance(kernel, KernelInterface) and isinstance(function := layers_of(kernel)[-1], JITFunction):
            if function.is_gluon():
                raise Mistake(f"{name} is written in Gluon, and only `@triton.jit` functions can be built", "function")
            return name or "", kernel
    problem = f"has no `@triton.jit` function {name[:80]!a}" if name else "needs a `function`"
    raise Mistake(f"{path.name} {problem}. It has {', '.join(kernels) or 'none'}.", "function")


def _describe(name: str, kernel: Any) -> dict[str, Any]:
    layers = layers_of(kernel)
    tuners = [(name + ".fn" * depth, each) for depth, each in enumerate(layers) if isinstance(each, Autotuner)]
    configs = (
        [_settings(f"{at}.configs[{n}]", config) for n, config in enumerate(each.configs)] for at, each in tuners
    )
    return {
        "function": layers[-1].__name__,
        "constants": [each.name for each in layers[-1].params if each.is_constexpr],
        "arguments": [each.name for each in layers[-1].params if not each.is_constexpr],
        "configs": [dict(item for each in chosen for item in each.items()) for chosen in itertools.product(*configs)],
    }


def _settings(expression: str, config: Any) -> dict[str, Any]:
    """Spell an autotuner's configuration as a manifest would. A value that JSON lacks is named by where it is."""
    given: Mapping[str, Any] = config.all_kwargs()
    return {
        name: value
        if type(value) in (bool, int, float, str)
        else {"python": f"{expression}.all_kwargs()[{name!r}]", "label": str(plain(value))}
        for name, value in given.items()
    }
