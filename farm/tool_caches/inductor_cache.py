"""Puts a farm behind Inductor's caches of FX graphs, AOTAutograd's results and autotuning results.

Inductor's remote caches take a `RemoteCacheBackend` in place of Redis. Like all of `torch._inductor`, that is private.
It does not reach the compile workers, the timings of matmul templates or the C++ compiler, so those get hooks of their
own. The last is in `inductor_cpp.py`.
"""

import functools
import json
import os
from collections.abc import Callable
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._inductor import async_compile, codecache, config, cpu_vec_isa, remote_cache

from farm.tool_caches import inductor_cpp
from farm.tool_caches.machine import digest_of_parts, machine_kind
from farm.tool_caches.remote_store import RemoteStore

_compile_triton = async_compile._worker_compile_triton
_look_up_timings = codecache.PersistentCache.lookup
_SWITCHES = (
    (config, "fx_graph_remote_cache"),
    (config, "autotune_remote_cache"),
    (autograd_config, "enable_remote_autograd_cache"),
)
# This maps each way to compute an operator to its time.
Timings = dict[Any, float]


def install(store: RemoteStore) -> None:
    _use_backend(store)
    async_compile._worker_compile_triton = functools.partial(_compile_triton_in_worker, store)
    codecache.PersistentCache.lookup = functools.partialmethod(_look_up_shared_timings, store)
    inductor_cpp.install(store)
    for module, name in _SWITCHES:
        # An assignment would hold for this thread only, and would override what the user has chosen.
        if (setting := module._config[name]).default is None:
            setting.default = True


class _Backend(remote_cache.RemoteCacheBackend):  # type: ignore[misc]
    """Stores each entry after a line that names the vector instruction sets for which it may hold C++.

    That C++ has the vector width built in, and Inductor's keys leave it out. The width depends on the compiler as well
    as the CPU. Finding it takes seconds, which a program that runs only on a GPU should not pay, so it is checked
    after the lookup, and only for an entry whose writer knew it.
    """

    def __init__(self, store: RemoteStore) -> None:
        super().__init__()
        self._store = store

    def _get(self, key: str) -> bytes | None:
        if (entry := self._store.get(self._name_of(key))) is None:
            return None
        vector_isas, _, data = entry.partition(b"\n")
        return data if not vector_isas or vector_isas == _vector_isas() else None

    def _put(self, key: str, data: bytes) -> None:
        # A process that has never asked for the instruction sets has generated no C++ for them.
        has_asked = cpu_vec_isa.valid_vec_isa_list.cache_info().currsize > 0
        self._store.put(self._name_of(key), (_vector_isas() if has_asked else b"") + b"\n" + data)

    def _name_of(self, key: str) -> str:
        # Every key starts with `pt2:` and the name of its cache.
        return _name(key.removeprefix("pt2:").partition(":")[0], key)


def _name(kind: str, *parts: object) -> str:
    # This variable narrows the vectors in generated code.
    return f"inductor/{machine_kind()}/{kind}/{digest_of_parts(os.environ.get('ATEN_CPU_CAPABILITY'), *parts)}"


def _vector_isas() -> bytes:
    return json.dumps([[str(isa), isa.build_arch_flags()] for isa in cpu_vec_isa.valid_vec_isa_list()]).encode()


def _use_backend(store: RemoteStore) -> None:
    # This is the base class of all the remote caches, and of none of the local ones.
    remote_cache.RedisRemoteCache.backend_override_cls = functools.partial(_Backend, store)


def _compile_triton_in_worker(store: RemoteStore, *arguments: Any, **keywords: Any) -> Any:
    """Compile a Triton kernel in one of Inductor's worker processes, which is where its best configuration is read."""
    _use_backend(store)
    return _compile_triton(*arguments, **keywords)


def _look_up_shared_timings(
    cache: Any,
    store: RemoteStore,
    choices: list[Any],
    op: str,
    inputs: str,
    benchmark: Callable[[list[Any]], Timings] | None,
    hint_override: int | None = None,
) -> Timings:
    """Return the timings of `max-autotune`'s choices from Inductor's file, or else the farm, or else `benchmark`."""
    look_up: Callable[[Any], Timings] = functools.partial(
        _look_up_timings, cache, choices, op, inputs, hint_override=hint_override
    )
    if config.force_disable_caches or not config.autotune_remote_cache or len(look_up(None)) == len(choices):
        return look_up(benchmark)
    hashes = [choice.hash_key() for choice in choices]
    setup = codecache.torch_key(), cache.system["hash"], torch.get_num_threads(), torch.get_float32_matmul_precision()
    name = _name("timings", setup, torch.compiler.config.cache_key_tag, op, inputs, hint_override, sorted(hashes))
    if (entry := store.get(name)) is not None:
        shared = json.loads(entry)
        return look_up(lambda _: {choice: shared[choice.hash_key()] for choice in choices})
    timings = look_up(benchmark)
    if benchmark:
        store.put(name, json.dumps({choice.hash_key(): float(timings[choice]) for choice in choices}).encode())
    return timings
