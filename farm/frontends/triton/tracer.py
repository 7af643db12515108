"""Gets the answers of the child process that runs one file of the user's. `child/server.py` lists the requests.

Answers are kept in FARM_HOME with all that the child has read to give them. While that is unchanged, no process starts
and Triton is not imported.
"""

import contextlib
import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from cache.keys import digest_of
from farm.files.memo_folder import MemoFolder
from farm.frontends.triton.child.dependencies import still_hold
from farm.spec.locations import anchored
from farm.spec.settings import Settings
from workers.sandbox.launch import ROOT, python_command
from workers.spec.languages.triton import KNOBS, OPTIONS

_log = logging.getLogger(__name__)
# Each request and each answer is a table of JSON.
Message = dict[str, Any]
# These knobs act only through the IR, the options and the cache's folder, so a build can do what the program would.
_HEEDED = "TRITON_(CACHE_DIR|HOME|DEBUG|F32_DEFAULT|(DEFAULT|FORCE_DISABLE)_FP_FUSION|DISABLE_LINE_INFO"
_HEEDED += "|ALLOW_NON_CONSTEXPR_GLOBALS)"
_IGNORED = f"(?!{_HEEDED}$){KNOBS}"
# A program that runs with one of these looks elsewhere in Triton's cache, or expects other code there.
_MATTERING = r"AMDGCN_USE_\w+|DISABLE_\w+|PTXAS_\w+|TRITON_(HIP_USE|PTXAS|LIBDEVICE|OVERRIDE|INSTRUMENTATION)_\w+"
# Native code and the interpreter read these, which the child cannot see them do.
_ALWAYS_READ = rf"{_HEEDED}|HOME|(PYTHON|LD_|LC_)\w+|\w+_VISIBLE_DEVICES"
# A shell changes these from one command to the next.
_OF_SHELL = ("_", "OLDPWD", "SHLVL")
_STANDARD_ERROR = 2


class _Died(Exception):
    """The child has crashed or hung. The message completes a sentence about the user's code."""


class _Child:
    def __init__(self, opening: Message, environment: Mapping[str, str], seconds: float) -> None:
        self._socket, far_end = socket.socketpair()
        self._socket.settimeout(seconds)
        self._answers = self._socket.makefile("rb")
        with far_end:
            # What the user's code prints must not mix with a command's JSON. Ctrl-C is for this process to act on.
            self._process = subprocess.Popen(
                python_command("farm.frontends.triton.child.server", far_end.fileno()),
                stdin=subprocess.DEVNULL,
                stdout=_STANDARD_ERROR,
                pass_fds=[far_end.fileno()],
                env=environment,
                process_group=0,
            )
        self._socket.sendall(json.dumps(opening).encode() + b"\n")

    def ask(self, request: Message) -> Message:
        try:
            self._socket.sendall(json.dumps(request).encode() + b"\n")
            line = self._answers.readline()
        except TimeoutError:
            limit = f"{self._socket.gettimeout():g} s, which FARM_COMPILE_SECONDS sets"
            raise _Died(f"passed its time limit of {limit}") from None
        except ConnectionError:
            line = b""
        if not line.endswith(b"\n"):
            status = self.close()
            raise _Died(
                f"was ended by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
            )
        answer: Message = json.loads(line)
        return answer

    def close(self) -> int:
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._answers.close()
        self._socket.close()
        return self._process.wait()


class Tracer:
    """One child serves all targets, unless the user's code asks which GPU it has. Then each target gets its own."""

    # Tuning leaves a tracer open. Its children may hold PyTorch, so the thread's next tracer closes it.
    _latest: ClassVar[dict[tuple[int, int], "Tracer"]] = {}

    def __init__(self, path: Path, root: Path, folders: Sequence[Path], *, has_absolute_paths: bool) -> None:
        settings = Settings.read()
        self._seconds, self._memos = settings.compile_seconds, MemoFolder(anchored(settings.home), "trace")
        self._opening = {
            "path": str(path),
            "root": str(root),
            "folders": list(map(str, folders)),
            "has_absolute_paths": has_absolute_paths,
            "ignored_knobs": _IGNORED,
            "options": list(OPTIONS),
        }
        ignored = {name for name in os.environ if re.fullmatch(_IGNORED, name)}
        if mattering := sorted(name for name in ignored if re.fullmatch(_MATTERING, name)):
            _log.warning("%s: the farm builds without %s", path.name, ", ".join(mattering))
        kept = {name: value for name, value in os.environ.items() if name not in {*ignored, *_OF_SHELL}}
        # A set's order may reach the IR.
        self._environment = kept | {"PYTHONHASHSEED": "0"}
        self._children: list[_Child] = []
        # This has the child that serves each target, by the target's JSON.
        self._serving: dict[str, _Child] = {}
        self._installation = ""

    def installation(self) -> str:
        """Return the digest of Triton's own files. Ask for it first, so that it is kept without the user's."""
        if not self._installation:
            self._installation = self._recalled(None, [{"ask": "installation"}])[0].get("digest", "")
        return self._installation

    def answers(self, requests: Sequence[Message]) -> list[Message]:
        return self._recalled(self._opening, requests)

    def close(self) -> None:
        self._serving.clear()
        while self._children:
            self._children.pop().close()

    def _recalled(self, opening: Message | None, requests: Sequence[Message]) -> list[Message]:
        variables = sorted(each for each in self._environment.items() if re.fullmatch(_ALWAYS_READ, each[0]))
        machine = [socket.gethostname(), sys.executable, sys.version, str(ROOT), str(Path.cwd()), variables]
        key = digest_of(json.dumps([machine, opening, requests]).encode())
        memo = json.loads(self._memos.recall(key) or "null")
        if not (memo and still_hold(memo["dependencies"], self._environment)):
            try:
                memo = self._ask_all(requests)
            except BaseException:
                self.close()
                raise
            # A file that was edited while the child ran may have been read in either state.
            if memo["dependencies"] is not None and still_hold(memo["dependencies"], self._environment):
                self._memos.remember(key, json.dumps(memo).encode())
        return [each | {"ir": memo["irs"][each["ir"]]} if "ir" in each else each for each in memo["answers"]]

    def _ask_all(self, requests: Sequence[Message]) -> Message:
        if (latest := self._latest.get(thread := (os.getpid(), threading.get_ident()), self)) is not self:
            latest.close()
        self._latest[thread] = self
        answers, irs, is_reusable = list[Message](), dict[str, int](), True
        for request in requests:
            try:
                # A file whose import has hung or crashed would do so again for each target.
                answer = answers[-1] if not is_reusable and request["ask"] == "describe" else self._ask(request)
            except _Died as died:
                self.close()
                answer, is_reusable = {"error": {"message": f"the Python that makes its IR {died}"}}, False
            # Many shards share an IR, which is kept once.
            answers.append(answer | {"ir": irs.setdefault(answer["ir"], len(irs))} if "ir" in answer else answer)
        of_children: list[Any] = [None]
        with contextlib.suppress(_Died):
            of_children = [each.ask({"ask": "dependencies"})["all"] for each in self._children]
        is_reusable &= None not in of_children
        dependencies = list({tuple(one) for each in of_children for one in each}) if is_reusable else None
        return {"answers": answers, "irs": list(irs), "dependencies": dependencies}

    def _ask(self, request: Message) -> Message:
        target = json.dumps(request.get("target"))
        child = self._serving.get(target) or next(reversed(self._children), None)
        if not child or "is_bound" in (answer := child.ask(request)):
            self._children.append(child := _Child(self._opening, self._environment, self._seconds))
            answer = child.ask(request)
        self._serving[target] = child
        return answer
