"""Reads, writes and checks a lock file, which holds the digests that a manifest's build is expected to have."""

import json
from collections.abc import Sequence
from pathlib import Path

from pydantic import BaseModel

from farm.errors import ArtifactError, UsageError
from farm.files.atomic_file import replace_file
from farm.runtime.artifact_folder import code_among, weights_among
from farm.spec.kernels import Kernel
from farm.spec.status import JobStatus, ShardResult
from workers.spec.messages import Failure

LOCK_FORMAT = 1
_RENEW = "If that is meant, run `farm build --write-lock`."
_REWRITE = "Write it again with --write-lock and no -t."


class _LockedShard(BaseModel, defer_build=True):
    key: str
    artifacts: dict[str, str]


class Lock(BaseModel, defer_build=True):
    format: int = LOCK_FORMAT
    # The outer keys are the kernels' names, and the inner ones are targets.
    kernels: dict[str, dict[str, _LockedShard]]

    def check_for_leftovers(self, kernels: Sequence[Kernel], path: Path, *, has_all_targets: bool) -> None:
        """Raise if the lock has a kernel that the manifest lacks.

        A target that it lacks counts only with `has_all_targets`, which says that no `-t` has replaced the manifest's.
        """
        wanted = {kernel.name: kernel.shards for kernel in kernels}
        for name, targets in self.kernels.items():
            for target in targets:
                if name not in wanted or (has_all_targets and target not in wanted[name]):
                    raise ArtifactError(f"{path} has {name!r} for {target!r}, and the manifest does not. {_RENEW}")

    def verify(self, status: JobStatus) -> None:
        """Fail, in `status`, each built shard that is not locked or has other bytes. Another key alone passes."""
        for result in status.results:
            if result.is_built and (failure := self._mismatch(result)):
                status.fail(result, failure)

    def _mismatch(self, result: ShardResult) -> Failure | None:
        if not (locked := self.kernels.get(result.kernel, {}).get(result.target)):
            message, hint = "it is not in the lock file", _RENEW
        elif locked.artifacts == result.artifacts:
            return None
        elif locked.key == result.key:
            message = "its key is the one in the lock file, but its bytes are not"
            hint = "The cache or the lock file is wrong: `farm build --check` tells which."
        elif code_among(locked.artifacts) == code_among(result.artifacts):
            before, now = weights_among(locked.artifacts), weights_among(result.artifacts)
            first, *rest = sorted(name for name in before.keys() | now.keys() if before.get(name) != now.get(name))
            others = f" and {len(rest):,} more" if rest else ""
            message, hint = f"its code is that in the lock file, but its weights are not: {first!r}{others}", _RENEW
        else:
            message, hint = "its bytes are not those in the lock file: its source, options or tools changed", _RENEW
        return Failure(kind="mismatch", stage="lock", message=message, hint=hint)


def read_lock(path: Path) -> Lock:
    try:
        document = json.loads(text := path.read_bytes())
        if document["format"] > LOCK_FORMAT:
            raise UsageError(f"{path} was written by a later kernel-farm: upgrade")
        return Lock.model_validate(document)
    except UsageError:
        # It is a ValueError too, so the last clause would otherwise call the file damaged.
        raise
    except FileNotFoundError:
        raise UsageError(f"there is no lock file {path}: `farm build --write-lock` writes it") from None
    except json.JSONDecodeError as error:
        cause = "it holds a merge conflict" if b"\n<<<<<<<" in text else f"it is not JSON: {error.msg}"
        raise UsageError(f"{path}:{error.lineno}: error [lock]: {cause}. {_REWRITE}") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UsageError(f"{path} is damaged, or is not a lock file. {_REWRITE}") from None


def write_lock(path: Path, status: JobStatus, earlier: Lock | None) -> None:
    """Write the lock file of a successful build. Of an `earlier` lock, only these kernels' other targets stay."""
    kept = earlier.kernels if earlier else {}
    kernels = {result.kernel: dict(kept.get(result.kernel, {})) for result in status.results}
    for result in status.results:
        kernels[result.kernel][result.target] = _LockedShard(key=result.key or "", artifacts=result.artifacts)
    text = json.dumps(Lock(kernels=kernels).model_dump(), indent=1, sort_keys=True, ensure_ascii=False)
    replace_file(path, f"{text}\n".encode())
