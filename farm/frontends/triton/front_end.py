"""Turns a Python file and one combination of its keys into the IR and the settings of each shard."""

import dataclasses
import functools
import importlib.metadata
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from cache.keys import digest_of
from farm.errors import UsageError
from farm.frontends.languages.front_end import FrontEnd, Keys, SourceFile, Variant
from farm.frontends.triton.candidates import Candidates, label_of
from farm.frontends.triton.keys import check_forms, completed
from farm.frontends.triton.own_cache import CacheEntry
from farm.frontends.triton.signatures import Signature
from farm.frontends.triton.tracer import Message, Tracer
from farm.runtime.calls.formulas import evaluate
from farm.spec.kernels import BadOption, Kernel, Origin
from workers.languages.triton.errors import first_error
from workers.spec.languages.language import SourceError
from workers.spec.languages.triton import IR_FILE, OPTIONS, Triton, stamps_files, triton_target
from workers.spec.targets import TARGETS
from workers.spec.tuning import configs_in

# The child process reaches into Triton's JIT, which changes from one release to the next.
_RELEASE = "3.9."
# These say how the file is imported, so they are the same for all targets.
_OF_FILE = ("function", "line_info", "python_path")
# The dashboard shows this as a shard's source.
_SOURCE = "Triton's function {}\nIts Python stays on the client, which sends the IR that the stage `parse` shows.\n"


@dataclass(frozen=True)
class _Order:
    """One shard to trace."""

    target: str
    keys: Keys
    # This has the constants and the options of the tuning file's winner, in place of those of the first candidate.
    winner: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class _Traced:
    settings: Triton
    ir: bytes = b""
    entry: CacheEntry | None = None


class TritonFrontEnd(FrontEnd):
    """An instance serves one file, from the call of `completed` on."""

    keys = (*_OF_FILE, "signature", "dtypes", "constants", "configs", *OPTIONS, "grid", "candidates", "fill_cache")
    multiplied = ("signature.*", "dtypes.*", "constants.*", "configs", *OPTIONS)

    def completed(self, file: SourceFile, keys: Mapping[str, Keys]) -> Mapping[str, Keys]:
        first = next(iter(keys.values()))
        for of_target in keys.values():
            check_forms(of_target)
            if differing := next((key for key in _OF_FILE if of_target.get(key) != first.get(key)), None):
                raise BadOption(f"`{differing}` must be the same for all targets", ("when",))
        if not file.path:
            raise UsageError("Triton reads a function from its file, so give that file's Path")
        self._file, self._version, self._others = file, _installed_version(), dict[str, Origin]()
        self._path = path = Path(os.path.normpath(file.path.absolute()))
        root = Path(os.path.normpath((file.manifest_folder or path.parent).absolute()))
        folders = [((file.manifest_folder or Path()) / str(each)).resolve() for each in first.get("python_path", ())]
        self._tracer = Tracer(path, root, folders, has_absolute_paths=first.get("line_info") == "absolute")
        self._tracer.installation()
        answers = self._answers([_request("describe", target, first) for target in keys])
        self._described = dict(zip(keys, answers, strict=True))
        names = (each["function"] for each in answers if "function" in each)
        self._function = next(names, first.get("function", path.stem))
        self._name = first.get("function", self._function)
        try:
            return {
                at: keys[at] if "error" in each else completed(keys[at], each) for at, each in self._described.items()
            }
        except BadOption:
            self._tracer.close()
            raise

    def stem(self, file_stem: str, keys: Keys) -> str:
        return str(self._name)

    def label(self, key: str, item: Any, keys: Keys) -> str | None:
        if key != "configs":
            return f"{key}={label_of(item)}" if isinstance(item, Mapping | list | tuple) else None
        # Only what tells the configurations apart is named.
        varying = [name for name in item if any(each.get(name) != item[name] for each in keys[key])]
        return "-".join(f"{name}={label_of(item[name])}" for name in varying)

    def variants(self, file: SourceFile, combinations: Sequence[Mapping[str, Keys]]) -> Iterator[Variant]:
        try:
            traced = iter(self.trace([_Order(*shard) for each in combinations for shard in each.items()]))
        finally:
            self._tracer.close()
        source, origin = _SOURCE.format(self._function).encode(), Origin(file.label, b"", others=self._others)
        for combination in combinations:
            shards = {target: next(traced) for target in combination}
            settings = {target: each.settings for target, each in shards.items()}
            entries = {target: each.entry for target, each in shards.items()}
            yield Variant(source, settings, origin, _files(shards), TritonKernel(self, combination, entries))

    def trace(self, orders: Sequence[_Order]) -> list[_Traced]:
        signatures = [_signature(each) for each in orders]
        # Sorted by target, so that the child seldom has to change to another.
        asked = sorted(range(len(orders)), key=lambda at: orders[at].target)
        asked = [at for at in asked if "error" not in self._described[orders[at].target]]
        requests = [
            _request("trace", orders[at].target, orders[at].keys)
            | {"signature": signatures[at].forms, "keywords": _keywords(orders[at])}
            | {"installation": self._tracer.installation()}
            for at in asked
        ]
        answers = dict(zip(asked, self._answers(requests), strict=True))
        return [
            self._traced(order, signatures[at], answers.get(at) or self._described[order.target])
            for at, order in enumerate(orders)
        ]

    def _answers(self, requests: Sequence[Message]) -> list[Message]:
        answers = self._tracer.answers(requests) if requests else []
        for answer in answers:
            if "mistake" in answer:
                self._tracer.close()
                raise BadOption(answer["mistake"][0], tuple(answer["mistake"][1:]))
            for name, path in answer.get("files", {}).items():
                if name not in self._others:
                    self._others[name] = self._origin(Path(path))
        return answers

    def _origin(self, path: Path) -> Origin:
        """Messages name another file by the way from the source's folder to it, if it lies there."""
        folder = self._path.parent
        label = Path(self._file.label).parent / path.relative_to(folder) if path.is_relative_to(folder) else path
        return Origin(str(label), path.read_bytes() if path.is_file() else b"")

    def _traced(self, order: _Order, signature: Signature, answer: Message) -> _Traced:
        keys, common = order.keys, {"version": self._version, "function": self._function}
        if "error" in answer:
            return _Traced(Triton(**common, error=first_error(answer.get("log", "")) or SourceError(**answer["error"])))
        is_stamped = keys.get("line_info") == "absolute" and stamps_files(TARGETS[order.target])
        ir, digest = _encoded(answer["ir"])
        given = {name: answer[name] for name in ("arguments", "constants", "backend_options")} | {
            "files": {IR_FILE: digest},
            "has_line_info": answer["has_line_info"] and keys.get("line_info") != "none",
            "file_stamps": _stamps(answer) if is_stamped else {},
            "grid": _grid(keys, answer),
            "examples": signature.examples if "candidates" in keys else {},
            "is_tuned": order.winner is not None,
        }
        try:
            settings = Triton.model_validate(common | given)
        except ValidationError as error:
            problem = error.errors()[0]
            raise BadOption(f"`{problem['loc'][0]}`: {problem['msg'].removeprefix('Value error, ')}") from None
        return _Traced(settings, ir, CacheEntry(**answer["entry"]) if keys.get("fill_cache", True) else None)


@dataclass(frozen=True)
class TritonKernel:
    """The `ClientSide` of one variant. Both tables are by target."""

    front_end: TritonFrontEnd
    keys: Mapping[str, Keys]
    entries: Mapping[str, CacheEntry | None]

    def candidates(self, target: str) -> Candidates | None:
        given = self.keys[target].get("candidates", "autotune")
        # The autotuner's are missing only if the file could not be imported.
        return None if given == "autotune" else Candidates.read(given)

    def with_tuning(self, kernel: Kernel) -> Kernel:
        orders = []
        for target, options in kernel.shards.items():
            settings = options.language
            assert isinstance(settings, Triton)
            config, candidates = configs_in(options.tuning).get(settings.function), self.candidates(target)
            winner = candidates.find(config) if config and candidates else None
            if winner is not None or settings.is_tuned:
                orders.append(_Order(target, self.keys[target], winner))
        traced = dict(zip((each.target for each in orders), self.front_end.trace(orders), strict=True))
        changed = {at: kernel.shards[at].model_copy(update={"language": each.settings}) for at, each in traced.items()}
        shards = {**kernel.shards, **changed}
        used = {digest for each in shards.values() if each.language for digest in each.language.files.values()}
        files = {digest: ir for digest, ir in {**kernel.files, **_files(traced)}.items() if digest in used}
        side = dataclasses.replace(self, entries={**self.entries, **{at: each.entry for at, each in traced.items()}})
        return dataclasses.replace(kernel, shards=shards, files=files, client_side=side)

    def is_waiting_for(self, target: str) -> bool:
        entry = self.entries.get(target)
        return entry is not None and not entry.exists()

    def receive(self, target: str, metadata: Mapping[str, Any], read: Callable[[str], bytes]) -> None:
        if entry := self.entries[target]:
            entry.write(kind := TARGETS[target].backend.kind, read(kind), metadata["triton"])


def _installed_version() -> str:
    try:
        version = importlib.metadata.version("triton")
    except importlib.metadata.PackageNotFoundError:
        version = ""
    if not version.startswith(_RELEASE):
        found = f"Triton {version}" if version else "no Triton"
        raise UsageError(f"this machine has {found}, and needs {_RELEASE}x: run `pip install 'kernel-farm[triton]'`")
    return version


def _request(ask: str, target: str, keys: Keys) -> Message:
    return {"ask": ask, "target": triton_target(TARGETS[target]), "function": keys.get("function")}


def _keywords(order: _Order) -> dict[str, Any]:
    """Return the constants and the options, which Triton's JIT takes together."""
    keys, candidate = order.keys, order.winner
    if candidate is None:
        candidate = (
            {} if keys.get("candidates", "autotune") == "autotune" else Candidates.read(keys["candidates"]).listed[0]
        )
    options = {name: keys[name] for name in OPTIONS if name in keys}
    return {**keys.get("constants", {}), **options, **keys.get("configs", {}), **candidate}


def _signature(order: _Order) -> Signature:
    return Signature(order.keys.get("signature", {}), order.keys.get("dtypes", {}), _keywords(order))


def _grid(keys: Keys, answer: Message) -> list[str]:
    given = keys.get("grid", ())
    formulas = list(map(str, given if isinstance(given, list | tuple) else [given]))
    # The arguments have no values until the launch, so any will do to check the names.
    integers = (each["name"] for each in answer["arguments"] if each["type"][0] in "iu" or each["value"] == "1")
    try:
        if len(evaluate(", ".join(formulas), dict.fromkeys(integers, 2**20 + 1) | answer["constants"])) > 3:
            raise ValueError("it has more than three dimensions")
    except ValueError as error:
        raise BadOption(f"`grid`: {error}", ("grid",)) from None
    return formulas


def _stamps(answer: Message) -> dict[str, tuple[int, int]]:
    """Return the time and the size of each file that the IR names by its path."""
    paths = (Path(each) for each in answer["files"] if f'"{each}"' in answer["ir"])
    statuses = {str(each): each.stat() for each in paths if each.exists()}
    return {path: (max(int(each.st_mtime), 1), max(each.st_size, 1)) for path, each in statuses.items()}


@functools.lru_cache(maxsize=256)
def _encoded(ir: str) -> tuple[bytes, str]:
    return (data := ir.encode()), digest_of(data)


def _files(traced: Mapping[str, _Traced]) -> dict[str, bytes]:
    return {digest: each.ir for each in traced.values() for digest in each.settings.files.values()}
