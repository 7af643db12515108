"""Pydantic field types that requests and archives share."""

from typing import Annotated

from pydantic import Field

from cache.keys import DIGEST_PATTERN

Digest = Annotated[str, Field(pattern=DIGEST_PATTERN)]
