"""The exceptions that the public interface raises."""


class FarmError(Exception):
    """The base class of all of kernel-farm's errors."""


class UsageError(FarmError, ValueError):
    """A manifest, option, target, name or setting is wrong, or a limit is passed."""


class AccessDenied(UsageError):
    """The server wants a token, or one with another scope."""


class CompileError(FarmError):
    """A kernel did not compile."""


class CompilerCrashed(CompileError):
    """The compiler died, hung or ran out of memory on a kernel."""


class FarmUnavailable(FarmError):
    """The server, the store or the index cannot be reached or used."""


class ArtifactError(FarmError):
    """Built files are missing, damaged or for another machine."""


class RunError(FarmError):
    """A program failed while it ran."""


class ArgumentError(RunError, ValueError):
    """A program was given the wrong number, dtypes or shapes of arrays."""
