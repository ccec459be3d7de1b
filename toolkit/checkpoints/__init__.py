"""Loading weights into a live model, and saving a run so that it resumes exactly. `toolkit.hub` deals with the files.

>>> latest_checkpoint("a-run-that-has-not-started") is None
True
"""

from toolkit.checkpoints._latest import latest_checkpoint
from toolkit.checkpoints._load import load_weights
from toolkit.checkpoints._manager import CheckpointManager
from toolkit.checkpoints._report import LoadReport

__all__ = ["CheckpointManager", "LoadReport", "latest_checkpoint", "load_weights"]
