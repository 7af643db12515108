"""`farm.share_jax_cache` and `farm.share_inductor_cache`. Each imports its framework only when it is called."""

import importlib
import logging
import os

from farm.fork_locks import IMPORTING
from farm.tool_caches.machine import machine_kind
from farm.tool_caches.remote_store import store_for

_log = logging.getLogger(__name__)


def share_jax_cache(server: str | None = None, token: str | None = None) -> None:
    """Keep JAX's persistent compilation cache on a farm. The defaults are FARM_SERVER and FARM_TOKEN."""
    _share("jax", "jax_cache", server, token)


def share_inductor_cache(server: str | None = None, token: str | None = None) -> None:
    """Keep the caches of `torch.compile`'s default backend on a farm. The defaults are FARM_SERVER and FARM_TOKEN."""
    _share("torch", "inductor_cache", server, token)


def _share(framework: str, hooks: str, server: str | None, token: str | None) -> None:
    """Install a module's hooks. If that cannot be done, the program runs as it would have without them."""
    if not (url := server or os.environ.get("FARM_SERVER")):
        _log.warning("kernel-farm's cache is not used, since FARM_SERVER is not set")
        return
    with IMPORTING:
        version = importlib.import_module(framework).__version__
        try:
            machine_kind()
            module = importlib.import_module(f"farm.tool_caches.{hooks}")
            module.install(store_for(url, token or os.environ.get("FARM_TOKEN")))
        # The hooks are private to the frameworks, so a later release may have moved them.
        except (AttributeError, ImportError, KeyError, OSError) as error:
            _log.warning("kernel-farm's cache does not work with %s %s here: %r", framework, version, error)
