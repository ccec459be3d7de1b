"""The reasons why a folder gives no checkpoint. The package tells them apart; users catch `MissingFileError`."""

from toolkit.errors import MissingFileError


class NoWeightsError(MissingFileError):
    """The folder has no weights at all, as opposed to a checkpoint that lacks a file."""


class SeveralCheckpointsError(MissingFileError):
    """The folder holds checkpoints, but the caller has to say which."""


class ZeroCheckpointError(MissingFileError):
    """The folder is DeepSpeed's, whose weights are spread over the ranks' optimizer states."""
