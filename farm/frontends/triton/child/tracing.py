"""Makes one shard's IR, by calling the function as its program would and stopping where Triton would compile.

So the signature, the specializations and the key in Triton's cache are the JIT's own. One IR serves all shards of a
vendor that have equal arguments and that agree in those options which the code generator has actually read.
"""

import contextlib
import hashlib
import json
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import triton
import triton.language as tl
from triton import knobs
from triton._C.libtriton import get_cache_invalidating_env_vars, ir
from triton.backends.amd.compiler import HIPBackend
from triton.compiler import ASTSource, make_backend
from triton.runtime import Heuristics, cache

from farm.frontends.triton.child.dependencies import Recorder
from farm.frontends.triton.child.stand_ins import Driver, KnownArguments, Mistake, argument_for, layers_of

_NO_LINE_INFO, _INVALID_ATTRIBUTE = "TRITON_DISABLE_LINE_INFO", "print_generic_form"
_STANDARD_OUTPUT, _STANDARD_ERROR, _MAX_OUTPUT_BYTES = 1, 2, 2**16


class InvalidIr(Exception):
    """MLIR's verifier has rejected the IR. The argument is what it printed."""


@dataclass(frozen=True)
class _Generated:
    text: str
    # These are the options that went into it.
    options: Mapping[str, Any]


class _WatchedOptions:
    def __init__(self, options: Any) -> None:
        self._options = options
        self.read: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        self.read[name] = getattr(self._options, name, None)
        return getattr(self._options, name)


class Tracing:
    def __init__(self, driver: Driver, recorder: Recorder, sent_options: Sequence[str]) -> None:
        self._driver, self._recorder, self._sent_options = driver, recorder, sent_options
        self._generated: dict[str, list[_Generated]] = {}
        self._target_of: dict[int, Any] = {}
        # AMD's back end would take seconds to import PyTorch, only to see whether a stand-in is one of its tensors.
        HIPBackend._torch_available = False

    def trace(
        self,
        kernel: Any,
        scope: dict[str, Any],
        signature: Mapping[str, Any],
        keywords: Mapping[str, Any],
        installation: str,
    ) -> dict[str, Any]:
        """`keywords` has the constants and the options, whose expressions are evaluated in `scope`."""
        *wrappers, function = layers_of(kernel)
        backend = make_backend(self._driver.target)
        values = {name: argument_for(given) for name, given in signature.items()}
        values |= {name: _constant(given, scope) for name, given in keywords.items()}
        pinned = _apply_heuristics(wrappers, values, signature)
        # An option of the other vendor's is left out, so that one table serves both.
        known = vars(backend.parse_options({"enable_fp_fusion": True}))
        values = {name: each for name, each in values.items() if name in known or name in function.arg_names}
        for parameter in function.params:
            if parameter.name not in values and not parameter.has_default:
                key = "constants" if parameter.is_constexpr else "signature"
                raise Mistake(
                    f"{function.__name__} has the parameter {parameter.name}: add `{key}.{parameter.name}`", key
                )
        source, given_options = self._call(function, values, signature)
        with self._recorder.paused():
            options = backend.parse_options(given_options)
            sent = {name: value for name, value in vars(options).items() if name in self._sent_options}
            sent = {name: value for name, value in sent.items() if value is not None}
            if (on_worker := backend.parse_options(dict(sent))) != options:
                name = next(name for name, value in vars(options).items() if vars(on_worker)[name] != value)
                raise Mistake(f"workers do not take Triton's option `{name}`", "constants")
        constants = {function.arg_names[at]: value for (at, *inner), value in source.constants.items() if not inner}
        return {
            "ir": self._ir(source, backend, options),
            "arguments": list(_arguments(source, {name: values[name] for name in pinned})),
            "constants": {each.name: plain(constants.get(each.name)) for each in function.params if each.is_constexpr},
            "backend_options": sent,
            "has_line_info": not knobs.compilation.disable_line_info,
            "entry": self._cache_entry(source, backend, options, installation),
        }

    def _call(self, function: Any, values: Mapping[str, Any], signature: Mapping[str, Any]) -> tuple[Any, Any]:
        """Return the source and the options that the JIT gives to `triton.compile` for these arguments."""
        if self._target_of.get(id(function)) != self._driver.target:
            # The JIT asks for the target as it makes the state of a device, and that tells the user's code nothing.
            was_asked, self._target_of[id(function)] = self._driver.was_asked, self._driver.target
            function.device_caches[0] = function.create_binder()
            self._driver.was_asked = was_asked
        calls = []
        function.compile = lambda source, target, options: calls.append((source, options))
        # These hooks would be shown the stand-ins.
        function.pre_run_hooks = []
        function.run(grid=None, warmup=True, **values)
        ((source, options),) = calls
        # The JIT takes a number's type from its annotation or its value. `triton.compile` takes any type.
        types = dict(source.signature)
        for parameter in function.params:
            given = signature.get(parameter.name)
            if isinstance(given, dict) and given.get("kind") == "scalar" and not parameter.annotation_type:
                types[parameter.name] = given["dtype"]
        return ASTSource(function, types, source.constants, source.attrs), options

    def _ir(self, source: Any, backend: Any, options: Any) -> str:
        functions = backend.get_codegen_implementation(options)
        # `min_dot_size` is made anew each time, and is the same for all of a vendor's targets.
        hooks = sorted((name, each.__qualname__) for name, each in functions.items())
        call = [source.hash(), source.signature, source.constants, source.attrs]
        alike = self._generated.setdefault(repr([call, backend.target.backend, hooks]), [])
        for earlier in alike:
            if all(getattr(options, name, None) == value for name, value in earlier.options.items()):
                return earlier.text
        context, watched = ir.context(), _WatchedOptions(options)
        ir.load_dialects(context)
        backend.load_dialects(context)
        # The IR keeps its locations even if the binary will not, since a worker's errors need them.
        with self._recorder.paused():
            setting = os.environ.pop(_NO_LINE_INFO, None)
        try:
            with _output_held():
                module = source.make_ir(backend.target, watched, functions, backend.get_module_map(), context)
        finally:
            os.environ.update({} if setting is None else {_NO_LINE_INFO: setting})
        # Code that has asked for the target binds this process to it, so no other target will find this.
        alike.append(_Generated(text := _generic_form(module), watched.read))
        return text

    def _cache_entry(self, source: Any, backend: Any, options: Any, installation: str) -> dict[str, Any]:
        """Return where `triton.compile` looks for this shard, and the metadata that it has before its first stage."""
        # Computing that digest reads half a gigabyte, so the client keeps it.
        cache.triton_key = lambda: installation
        variables = get_cache_invalidating_env_vars()
        with self._recorder.paused():
            key = hashlib.sha256(cache.get_cache_key(source, backend, options, variables).encode()).hexdigest()
        metadata = {"hash": key, "target": backend.target, **vars(options), **variables}
        return {
            "cache": str(Path(knobs.cache.dir).absolute()),
            "stem": source.name[:150],
            "metadata": json.loads(json.dumps(metadata | {"triton_version": triton.__version__}, default=vars)),
        }


def _generic_form(module: Any) -> str:
    """Print a module in MLIR's generic form, from which a worker gets all of it back.

    An op's own syntax may leave things out. That of `scf.for` drops the locations of the loop's variables, which reach
    the line information. Triton has no switch for the form, but MLIR uses it for any module that fails verification.
    """
    # A module's attribute must have a dialect's prefix, and this one has none.
    module.set_attr(_INVALID_ATTRIBUTE, ir.builder(module.context).get_unit_attr())
    before, _, after = str(module).rpartition(f" {{{_INVALID_ATTRIBUTE}}}")
    assert before, "the module has other attributes"
    return before + after


@contextlib.contextmanager
def _output_held() -> Iterator[None]:
    """Print what the block prints once it has succeeded. If MLIR's verifier objects, raise that output instead."""
    held, real = os.memfd_create("output"), os.dup(_STANDARD_ERROR)

    def direct(to: int) -> None:
        sys.stdout.flush()
        for descriptor in (_STANDARD_OUTPUT, _STANDARD_ERROR):
            os.dup2(to, descriptor)

    direct(held)
    try:
        yield
    except RuntimeError as error:
        # The code generator wraps every other error. After this one, it has printed the whole module.
        sys.stdout.flush()
        output = os.pread(held, _MAX_OUTPUT_BYTES, 0).decode(errors="replace")
        os.ftruncate(held, 0)
        raise InvalidIr(output) from error
    finally:
        direct(real)
        os.write(_STANDARD_ERROR, os.pread(held, _MAX_OUTPUT_BYTES, 0))
        os.close(held)
        os.close(real)


def plain(value: Any) -> bool | int | float | str:
    """Return a constant as a number, or else as text that is the same in every process."""
    value = value.value if isinstance(value, tl.constexpr) else value
    if isinstance(value, bool | int | float) and abs(value) < 2**63 and math.isfinite(value):
        return value if isinstance(value, bool) else int(value) if isinstance(value, int) else float(value)
    if isinstance(value, tuple):
        return f"({', '.join(str(plain(each)) for each in value)})"[:1024]
    is_printed = value is None or isinstance(value, str | int | float | tl.dtype)
    return str(value if is_printed else getattr(value, "__name__", type(value).__name__))[:1024]


def _constant(given: Any, scope: dict[str, Any]) -> Any:
    if isinstance(given, list):
        return tuple(_constant(each, scope) for each in given)
    return eval(given["python"], {"tl": tl, "triton": triton, **scope}) if isinstance(given, dict) else given


def _apply_heuristics(wrappers: Sequence[Any], values: dict[str, Any], signature: Mapping[str, Any]) -> set[str]:
    """Add each value that a heuristic gives and the manifest does not. Return the arguments that those depend on."""
    read: set[str] = set()
    for wrapper in wrappers:
        for name, heuristic in wrapper.values.items() if isinstance(wrapper, Heuristics) else ():
            if name not in values:
                known = KnownArguments(name, values, signature)
                values[name] = heuristic(known)
                read |= known.read
    return read


def _arguments(source: Any, pinned: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the fields of each `Argument`."""

    def leaves(name: str, path: tuple[int, ...], type_: Any) -> Iterator[dict[str, Any]]:
        if isinstance(type_, tuple):
            for number, each in enumerate(type_):
                yield from leaves(f"{name}[{number}]", (*path, number), each)
            return
        attributes = dict(source.attrs.get(path, ()))
        yield {
            "name": name,
            "type": type_,
            "multiple_of": attributes.get("tt.divisibility", 1),
            "is_small": "tt.pointer_range" in attributes,
            "value": repr(source.constants[path]) if type_ == "constexpr" else _spelled(pinned, name),
        }

    for parameter in source.fn.params:
        if not parameter.is_constexpr:
            yield from leaves(parameter.name, (parameter.num,), source.signature[parameter.name])


def _spelled(values: Mapping[str, Any], name: str) -> str | None:
    return repr(values[name]) if name in values else None
