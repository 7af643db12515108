"""`BazelCache`: the rules of Bazel's cache, which its HTTP and gRPC transports share.

A file is stored under `cas/SHA256`, and the result of an action under `ac/SHA256`, after any prefix that keeps projects
apart. A result is a hit only while everything that it names is cached too, since Bazel may fail on one whose files are
gone.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncGenerator, Callable, Collection
from typing import NamedTuple, TypeVar

from api.protocols.action_results import (
    EMPTY,
    MAX_ITEMS,
    Malformed,
    children_of_directory,
    files_of_tree,
    outputs_of_result,
)
from cache.blob_service.service import BlobService
from cache.namespaces import Blob

NAMESPACE = "bazel"
# Results and trees are parsed in memory, so they have a limit of their own.
MAX_MESSAGE_BYTES = 32 * 2**20
MAX_DIRECTORY_BYTES = 4 * 2**20
# A smaller message takes less time to parse than to hand to a thread.
_SMALL_BYTES = 16 * 2**10
# Checking a message takes several times its size in memory, so those above this size take turns.
_LARGE_BYTES = 2**20
_Parsed = TypeVar("_Parsed")


class StoredDirectory(NamedTuple):
    """A Directory message, with the blobs of its files and of its subdirectories."""

    message: bytes
    files: set[Blob]
    subdirectories: set[Blob]


def file_name(digest: str) -> str:
    return f"cas/{digest}"


class BazelCache:
    """Whatever a method finds is marked as used, so that it is not evicted before Bazel fetches it."""

    def __init__(self, blobs: BlobService) -> None:
        self.blobs = blobs
        self._large_checks = asyncio.Semaphore(2)

    async def missing(self, files: Collection[Blob]) -> set[Blob]:
        """Return those of the files that are not cached. One that is cached with another size counts as missing."""
        wanted = set(files) - {EMPTY}
        cached = await self.blobs.find(NAMESPACE, {file_name(blob.digest) for blob in wanted}) if wanted else {}
        return {blob for blob in wanted if cached.get(file_name(blob.digest)) != blob}

    async def read(self, files: Collection[Blob]) -> dict[Blob, bytes]:
        """Return the bytes of those files that are cached. The caller bounds their total size."""
        cached = set(files) - await self.missing(files)
        contents = {**await self.blobs.read(cached - {EMPTY}), EMPTY.digest: b""}
        return {blob: contents[blob.digest] for blob in cached if blob.digest in contents}

    async def read_small(self, file: Blob) -> bytes | None:
        """Do what `read` does for one file of up to `READ_BYTES`, in a single step of the blob service."""
        if file == EMPTY:
            return b""
        fetched = await self.blobs.fetch(NAMESPACE, file_name(file.digest))
        return fetched.data if fetched and fetched.blob == file else None

    async def walk(self, root: Blob) -> AsyncGenerator[StoredDirectory]:
        """Yield each distinct Directory below `root` that is cached, parents first, always in the same order."""
        seen, unread = {root}, deque([root])
        while unread:
            batch = [unread.popleft()]
            if (size := batch[0].size) > MAX_DIRECTORY_BYTES:
                raise Malformed(f"a Directory is larger than the limit of {MAX_DIRECTORY_BYTES >> 20} MiB")
            while unread and (size := size + unread[0].size) <= _LARGE_BYTES:
                batch.append(unread.popleft())
            messages = await self.read(batch)
            for message in (messages[blob] for blob in batch if blob in messages):
                files, subdirectories = await _parsed(children_of_directory, message)
                unread += sorted(subdirectories - seen)
                seen |= subdirectories
                if len(seen) > MAX_ITEMS:
                    raise Malformed(f"the tree has more than the limit of {MAX_ITEMS:,} directories")
                yield StoredDirectory(message, files, subdirectories)

    async def put_result(self, name: str, result: bytes) -> None:
        """Store an ActionResult, or raise `Malformed`. Its outputs are checked only when it is fetched."""
        if len(result) > MAX_MESSAGE_BYTES:
            raise Malformed(f"the result is larger than the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
        async with self._turn_to_check(len(result)):
            await _parsed(outputs_of_result, result)
        await self.blobs.put(NAMESPACE, {name: result})

    async def find_result(self, name: str) -> Blob | None:
        """Return the blob to give to `read_result`, which tells a transport how much memory that will take."""
        blob = (await self.blobs.find(NAMESPACE, [name])).get(name)
        return blob if blob and blob.size <= MAX_MESSAGE_BYTES else None

    async def read_result(self, blob: Blob) -> bytes | None:
        """Return an ActionResult, or None if it or any of its outputs is not cached."""
        try:
            async with self._turn_to_check(blob.size):
                if (result := (await self.blobs.read([blob])).get(blob.digest)) is None:
                    return None
                files, trees, roots = await _parsed(outputs_of_result, result)
                if await self.missing(files | trees | roots):
                    return None
                del files
            for tree in trees - {EMPTY}:
                if not await self._has_files_of_tree(tree):
                    return None
            for root in roots:
                if not await self._has_all_below(root):
                    return None
        except Malformed:
            return None
        return result

    async def _has_files_of_tree(self, tree: Blob) -> bool:
        if tree.size > MAX_MESSAGE_BYTES:
            return False
        async with self._turn_to_check(tree.size):
            message = (await self.blobs.read([tree])).get(tree.digest)
            return message is not None and not await self.missing(await _parsed(files_of_tree, message))

    async def _has_all_below(self, root: Blob) -> bool:
        named, count = {root}, 0
        async with self._large_checks, contextlib.aclosing(self.walk(root)) as directories:
            async for directory in directories:
                if await self.missing(directory.files):
                    return False
                named |= directory.subdirectories
                count += 1
        return count == len(named)

    def _turn_to_check(self, size: int) -> contextlib.AbstractAsyncContextManager[None]:
        return self._large_checks if size > _LARGE_BYTES else contextlib.nullcontext()


async def _parsed(parse: Callable[[bytes], _Parsed], message: bytes) -> _Parsed:
    return parse(message) if len(message) <= _SMALL_BYTES else await asyncio.to_thread(parse, message)
