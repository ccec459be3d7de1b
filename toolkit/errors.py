"""The errors that toolkit raises when a model, a device or a file does not allow an answer.

Each is a `ToolkitError` and also the builtin that a caller would catch:

>>> issubclass(MissingFileError, OSError)
True
"""

__all__ = [
    "AccessDeniedError",
    "CorruptFileError",
    "HubError",
    "MissingDependencyError",
    "MissingFileError",
    "MissingRepoError",
    "NonFiniteError",
    "NonFiniteGradientError",
    "ToolkitError",
    "TrainingWarning",
    "UnknownDeviceError",
    "UnreachableError",
    "UnsupportedModelError",
]


class ToolkitError(Exception):
    """The base of every error defined here."""


class UnsupportedModelError(ToolkitError, ValueError):
    """The model, or the state that it is in, does not allow a right answer."""


class UnknownDeviceError(ToolkitError, LookupError):
    """No peak rate is on record for this device and dtype."""


class NonFiniteError(ToolkitError, FloatingPointError):
    """A tensor holds NaN or infinity. `module` is the dotted name of the module where that arose, if it is known."""

    def __init__(self, *args: object, module: str | None = None) -> None:
        super().__init__(*args)
        self.module = module


class NonFiniteGradientError(NonFiniteError):
    """A gradient holds NaN or infinity."""


class MissingDependencyError(ToolkitError, ImportError):
    """The call needs an optional package that is not installed."""


class HubError(ToolkitError, OSError):
    """A file could not be found, fetched or read."""


class MissingFileError(HubError):
    """The folder, repo or server has no such file."""


class MissingRepoError(HubError):
    """There is no such folder, repo or revision."""


class AccessDeniedError(HubError):
    """The server wants a token, or does not accept this one."""


class UnreachableError(HubError):
    """The server is down, stalled or rate-limiting, or offline mode is on, and the cache lacks the file."""


class CorruptFileError(HubError):
    """The file is truncated, malformed, unsafe to load, or not the one that was promised."""


class TrainingWarning(UserWarning):
    """A run goes on, but something about it, or about a figure reported for it, needs a look."""


class CheckFailedError(ToolkitError, ValueError):
    """`check_run` or `check_trainer` found an error, and its report was asked to raise."""
