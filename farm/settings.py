"""Defaults that come from the environment."""

import os
from pathlib import Path

import platformdirs
from pydantic import ValidationError

from farm.errors import UsageError
from workers.messages import Limits

_LIMITS = {"seconds": "FARM_COMPILE_SECONDS", "memory_mib": "FARM_COMPILE_MEMORY_MIB"}


def home() -> Path:
    return Path(os.environ.get("FARM_HOME") or platformdirs.user_cache_dir("kernel-farm")).expanduser()


def server() -> str | None:
    return os.environ.get("FARM_SERVER") or None


def token() -> str | None:
    return os.environ.get("FARM_TOKEN") or None


def cores() -> int:
    return len(os.sched_getaffinity(0))


def limits() -> Limits:
    try:
        return Limits.model_validate(
            {field: os.environ[name] for field, name in _LIMITS.items() if os.environ.get(name)}
        )
    except ValidationError as error:
        name = _LIMITS[str(error.errors()[0]["loc"][0])]
        raise UsageError(f"{name} is '{os.environ[name]}': give a positive number") from None
