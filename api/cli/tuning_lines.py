"""Says which entries of a tuning file built shards have used, and which were stale."""

from collections.abc import Iterable, Iterator

from api.cli.output import counted
from farm.spec.reports import printable, stale_tuning
from farm.spec.status import LookupResult, ShardResult


def stale_lines(results: Iterable[ShardResult | LookupResult]) -> Iterator[str]:
    for each in results:
        if notice := stale_tuning(each.metadata or {}):
            yield printable(f"{each.kernel} for {each.target}: {notice}")


def tuned_lines(results: Iterable[LookupResult]) -> Iterator[str]:
    for each in results:
        if each.metadata and (applied := each.metadata.get("tuning", {}).get("applied")):
            yield printable(f"{each.kernel} for {each.target} has {counted(len(applied), 'tuned kernel')}")
            for name in applied:
                settings = each.metadata["options"]["tuning"][name]
                yield printable(f"  {name}  {' '.join(f'{setting}={value}' for setting, value in settings.items())}")
