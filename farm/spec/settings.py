"""The settings of commands and of the server. Each comes from its flag, or else from the variable FARM_<NAME>."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import platformdirs
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from farm.errors import UsageError
from workers.spec.messages import Limits

_SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def cores() -> int:
    """Count the cores that this process may use."""
    return len(os.sched_getaffinity(0))


def format_size(count: int) -> str:
    """Format a number of bytes for people, such as `1.5 MiB`."""
    return ByteSize(count).human_readable(separator=" ").replace(".0 ", " ")


def _parse_duration(value: object) -> object:
    if not isinstance(value, str):
        return value
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", value.strip().lower())):
        raise ValueError("give a time such as 90s, 30m, 12h or 7d")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def _ray_address(value: str) -> str:
    """Return the address as HOST:PORT, with Ray's usual port by default. Ray's own `auto` is refused."""
    match = re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:]+\])(?::(\d{1,5}))?", value.strip())
    if not match or int(match[2] or 0) > 65535 or match[0] == "auto":
        raise ValueError("give the HOST:PORT of the cluster's head, as for `ray start --address`")
    return f"{match[1]}:{match[2] or 6379}"


Duration = Annotated[float, BeforeValidator(_parse_duration), Field(ge=0, le=1e10)]
Size = Annotated[ByteSize, Field(ge=0)]


class Settings(BaseSettings):
    """The settings that every command and `farm.compile` use."""

    model_config = SettingsConfigDict(env_prefix="FARM_", env_ignore_empty=True, frozen=True, defer_build=True)

    home: Path = Field(default_factory=lambda: platformdirs.user_cache_path("kernel-farm"))
    server: str | None = None
    token: SecretStr | None = None
    store: str | None = None
    db: SecretStr | None = None
    compile_seconds: float = Field(default=Limits().seconds, gt=0)
    compile_memory_mib: int = Field(default=Limits().memory_mib, gt=0)

    @classmethod
    def read(cls, **flags: Any) -> Self:
        """Combine the flags that are not None with the environment. Raise `UsageError` for a bad value."""
        given = {name: value for name, value in flags.items() if value is not None}
        try:
            return cls(**given)
        except ValidationError as error:
            # The value is not repeated: a secret may have gone to the wrong setting.
            name, message = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"].removeprefix("Value error, ")
            spelling = f"--{name.replace('_', '-')}" if name in given else f"FARM_{name.upper()}"
            raise UsageError(f"{spelling}: {message}") from None

    @property
    def limits(self) -> Limits:
        return Limits(seconds=self.compile_seconds, memory_mib=self.compile_memory_mib)

    @property
    def plain_token(self) -> str | None:
        return self.token.get_secret_value() if self.token else None


class MaintenanceSettings(Settings):
    """Adds the cache's limits, for `farm cache` and the server."""

    max_size: Size = ByteSize(50 * 2**30)
    # A weight is one blob, and the largest embedding tables have several GiB.
    max_blob_size: Annotated[Size, Field(le=2**40)] = ByteSize(16 * 2**30)
    grace: Duration = 3600
    keep_jobs: Duration = 7 * 86400


class ServerSettings(MaintenanceSettings):
    host: str = "127.0.0.1"
    port: int = Field(default=8080, ge=0, le=65535)
    workers: int | None = Field(default=None, ge=1, le=4096)
    ray: Annotated[str, AfterValidator(_ray_address)] | None = None
    worker_idle: Duration = 300
    max_queued: int = Field(default=1_000_000, ge=1)
    gc_interval: Duration = 60
    sweep_interval: Duration = 3600
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(str.lower)] = "info"
    log_format: Literal["auto", "json", "text"] = "auto"
