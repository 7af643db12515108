"""What a coordinator and a compile process say to each other."""

from typing import Any, Literal, Self

import msgpack
from pydantic import BaseModel, ConfigDict, Field

from workers.options import Options


class Message(BaseModel):
    model_config = ConfigDict(frozen=True)

    def pack(self) -> bytes:
        return bytes(msgpack.packb(self.model_dump()))

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        return cls.model_validate(msgpack.unpackb(data))


class Failure(Message):
    """Why a shard has no result.

    A `diagnostic` is the compiler's verdict on the source and the only kind that is cached. A `crash` is a compiler
    that died, hung or ran out of memory. A `fault` is the farm's own.
    """

    kind: Literal["diagnostic", "crash", "fault"]
    stage: str
    message: str
    hint: str = ""
    line: int | None = None
    column: int | None = None


class Order(Message):
    target: str
    options: Options
    # The digest that went into the key. A process with another toolchain refuses the order.
    toolchain: str


class Request(Message):
    """One source and the shards to build from it. With no orders, it asks for the canonical digest alone."""

    source: bytes
    orders: tuple[Order, ...] = ()
    dump_stages: bool = False


class Outcome(Message):
    failure: Failure | None = None
    ir_digest: str = ""
    artifacts: dict[str, bytes] = {}
    metadata: dict[str, Any] = {}
    stage_seconds: dict[str, float] = {}
    # File name to text, in the order of the stages.
    dumps: dict[str, str] = {}


class Reply(Message):
    """An outcome per order, or a single one for a request without orders."""

    outcomes: tuple[Outcome, ...]
    worker: str = ""
    peak_memory: int = 0
    # The process will take no further request.
    retiring: bool = False


class Limits(Message):
    """For any one stage, and for a compile process."""

    seconds: float = Field(120, gt=0)
    memory_mib: int = Field(4096, gt=0)
