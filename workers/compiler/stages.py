"""What a stage of the compiler is. `chains.py` and the backends list the stages, and `runner.py` runs them."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from workers.spec.options import Options
from workers.spec.targets import Target


@dataclass(frozen=True)
class Input:
    """Names an earlier stage whose result, or a part of it, a stage takes.

    With `pick`, the stage gets `pick(result)`, and targets share the stage whenever those values are equal, however
    much the rest of their results differ.
    """

    stage: str
    pick: Callable[[Any], Hashable] | None = None


@dataclass(frozen=True, eq=False)
class Stage:
    """One named step of a build, which is called as `run(*inputs, settings)`, or `run(*inputs)` if it has no settings.

    `run` sees nothing else of the target or the options, so targets that agree on its inputs and settings share one
    run. It must leave its inputs as they are, since other targets may still need them.
    """

    name: str
    run: Callable[..., object]
    # This picks what the stage needs to know of the target and the options. A result of None counts as no settings.
    settings: Callable[[Target, Options], Hashable] | None = None
    # By default, the one input is the result of the stage before.
    inputs: tuple[Input, ...] = ()
    # Different settings may give the same result. Results whose fingerprints are equal count as one input to later
    # stages, so a fingerprint must cover everything that those can read.
    fingerprint: Callable[[Any], object] | None = None
    # `--dump-stages` writes `str(result)` to a file with this suffix.
    suffix: str = "mlir"


@dataclass(frozen=True)
class Codegen:
    """A backend's way from the result of the stage `loops` to bytes."""

    # These stages make the device image of a program that is not cut.
    for_program: tuple[Stage, ...]
    # These make an object of one kernel of a model.
    for_kernel: tuple[Stage, ...]
    # This joins a model's objects into its image, which it returns by name. A CPU has no image: its objects are linked
    # with the host code.
    link: Callable[[Sequence[bytes], Target, Options], dict[str, bytes]] | None = None
    # The option `emulate` adds this stage, which makes CPU code of a real GPU's.
    emulation: Stage | None = None
    # The option `for_tuning` adds this stage, which lists the kernels' configurations. None stands for that of GPUs.
    candidates: Stage | None = None
