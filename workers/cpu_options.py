"""The options of the CPU pipeline."""

from pydantic import BaseModel


class CpuOptions(BaseModel):
    """The part of `Options` that only CPU targets read."""
