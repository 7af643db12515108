"""Puts a farm behind JAX's persistent compilation cache.

JAX reads and writes executables through a `CacheInterface`, but has no public way to supply one: its setting takes only
a folder or a cloud bucket. So this replaces `_get_cache`, the private function through which every access goes.
"""

import os
from typing import Any

import jax
from jax._src import compilation_cache
from jax._src.compilation_cache_interface import CacheInterface

from farm.tool_caches.machine import machine_kind
from farm.tool_caches.remote_store import RemoteStore

_get_folder_cache = compilation_cache._get_cache
_MIN_SECONDS, _DEFAULT_MIN_SECONDS = "jax_persistent_cache_min_compile_time_secs", 1.0
# A key is a function's name, which may be of any length, and then a SHA-256. This much of its end is kept.
_KEY_CHARACTERS = 200


class _FarmCache(CacheInterface):  # type: ignore[misc]
    """The farm, behind the folder in `jax_compilation_cache_dir` if there is one."""

    def __init__(self, store: RemoteStore, folder: Any | None) -> None:
        self._store, self._folder = store, folder

    def get(self, key: str) -> bytes | None:
        # A hit in the folder is not uploaded, since another kind of machine may have written it.
        value: bytes | None = self._folder.get(key) if self._folder else None
        if value is None and (value := self._store.get(_name_of(key))) is not None and self._folder:
            self._folder.put(key, value)
        return value

    def put(self, key: str, value: bytes) -> None:
        self._store.put(_name_of(key), value)
        if self._folder:
            self._folder.put(key, value)


def _name_of(key: str) -> str:
    return f"jax/{machine_kind()}/{key[-_KEY_CHARACTERS:]}"


def install(store: RemoteStore) -> None:
    def get_cache(backend: Any) -> Any:
        folder = _get_folder_cache(backend)
        # This setting asks JAX to compile again and compare with the folder, which a hit on the farm would prevent.
        return folder if jax.config.jax_compilation_cache_check_contents else _FarmCache(store, folder)

    # JAX stores only what was slow to compile, but a program's many small compilations add up.
    if getattr(jax.config, _MIN_SECONDS) == _DEFAULT_MIN_SECONDS and _MIN_SECONDS.upper() not in os.environ:
        jax.config.update(_MIN_SECONDS, 0.0)
    # In these releases, XLA's own caches put the folder's path into every key, so that no other user would hit.
    if jax.__version_info__ < (0, 11):
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    compilation_cache._get_cache = get_cache
