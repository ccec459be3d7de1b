"""`CheckpointManager`."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any

from toolkit import hub
from toolkit._base.arguments import check_integer
from toolkit._base.imports import is_instance, is_module
from toolkit._base.text import printable
from toolkit._names.saves import Manifest
from toolkit.checkpoints import _folder as folders
from toolkit.checkpoints._latest import PassedOver, refuse_to_start_again, warn_of
from toolkit.checkpoints._load import refuse_placeholders
from toolkit.checkpoints._ranks import on_every_rank, on_rank_0, rank_and_world_size
from toolkit.checkpoints._resuming import Resuming
from toolkit.checkpoints._saving import Saving
from toolkit.checkpoints._states import Stateful
from toolkit.errors import CorruptFileError, TrainingWarning, UnsupportedModelError


class CheckpointManager:
    """Saves and resumes a training loop. A job that is killed at any moment ends as if it had never stopped.

    >>> import tempfile, torch
    >>> model = torch.nn.Linear(2, 2)
    >>> optimizer = torch.optim.AdamW(model.parameters())
    >>> manager = CheckpointManager(tempfile.mkdtemp(), keep=2, model=model, optimizer=optimizer)
    >>> manager.resume()
    0
    >>> manager.save(100, extra={"best_loss": 2.5})
    '.../step-00000100'
    >>> manager.resume(), manager.extra
    (100, {'best_loss': 2.5})

    The random state of Python, numpy and torch is saved too. If there is a process group, `save` and `resume` are
    collectives: every rank must call them, and see the same folder.

    Args:
        folder: Where the saves go, each in a folder of its own.
        keep: How many saved steps of this run to keep; by default all.
        **objects: Whatever has `state_dict()` and `load_state_dict()`: modules, optimizers, a scheduler, a scaler, and
            `runtime.cycle(loader)`. The module called `model`, or else the first, is saved as `model.safetensors`.

    Attributes:
        extra: What was given to the save that was last made or resumed; before that, None.
    """

    def __init__(self, folder: str | os.PathLike[str], *, keep: int | None = None, **objects: Stateful) -> None:
        if not objects:
            raise TypeError("there is nothing to save; name the objects, as in CheckpointManager(folder, model=model)")
        for name, value in objects.items():
            if not (hasattr(value, "state_dict") and hasattr(value, "load_state_dict")):
                raise TypeError(
                    f"{name} is a {type(value).__name__}, which lacks state_dict() or load_state_dict(). Wrap a loader "
                    "in runtime.cycle, and give plain values to save(step, extra=...)"
                )
            if is_instance(value, "deepspeed", "DeepSpeedEngine"):
                raise UnsupportedModelError(f"{name} is DeepSpeed's engine; use its own save_checkpoint")
            if is_module(value):
                refuse_placeholders(value, "CheckpointManager cannot save them")
        self._folder = Path(folder).expanduser().absolute()
        self._keep = None if keep is None else check_integer("keep", keep)
        self._objects = objects
        self._parent: str | None = None  # the id of the save that was last made or resumed
        self.extra: Any = None

    def save(self, step: int, extra: object = None) -> str:
        """Write a save, and only then delete those beyond `keep`. Call it between optimizer steps.

        Args:
            step: How many steps have been done, which is what `resume` will return.
            extra: Small values of your own, such as the best loss so far.

        Returns:
            The save's folder.

        Raises:
            TypeError: A state holds something that could not be loaded without running code.
            OSError: The disk is full, say. Earlier saves are as they were.
        """
        steps = on_every_rank(lambda: check_integer("step", step, least=0))
        if len(set(steps)) > 1:
            raise ValueError(f"the ranks are saving different steps: {sorted(set(steps))}")
        with contextlib.ExitStack() as stack:
            draft = on_rank_0(lambda: self._start(steps[0], stack))
            files = Saving(self._objects, extra).write(draft)
            manifest = Manifest(steps[0], draft.name[-16:], self._parent, len(steps), list(self._objects), files)
            saved = on_rank_0(lambda: folders.publish(draft, manifest))
            self._parent, self.extra = manifest.id, extra
            if (keep := self._keep) is not None:
                on_rank_0(lambda: folders.delete_old(self._folder, manifest, keep))
        return str(saved)

    def resume(self) -> int:
        """Load the newest intact save into the objects. A warning names any newer one that was passed over.

        Returns:
            The step that was saved, or 0 if there is no save.

        Raises:
            ValueError: The save does not fit the objects, which are then as they were.
            CorruptFileError: There are saves, and all are damaged.
        """
        rank, world_size = rank_and_world_size()
        found, passed_over = on_rank_0(self._find_newest)
        if found is None:
            refuse_to_start_again(self._folder, passed_over)
            return 0
        path, manifest = found
        if rank == 0:
            warn_of(passed_over)
            if manifest.world_size != world_size:
                message = f"{path} was saved on {manifest.world_size} ranks and resumes on {world_size}"
                warnings.warn(
                    f"{message}, so its batches and random numbers will differ", TrainingWarning, stacklevel=2
                )
        self.extra = Resuming(self._objects, path, manifest).run()
        self._parent = manifest.id
        return manifest.step

    def _start(self, step: int, stack: contextlib.ExitStack) -> Path:
        self._folder.mkdir(parents=True, exist_ok=True)
        stack.enter_context(hub.file_lock(self._folder / folders.LOCK))
        later = [path for path in folders.newest_first(self._folder) if int(path.stem.removeprefix("step-")) > step]
        if later and self._parent is None:
            message = f"{later[0]} is from another run, and resume() will take it before this save of step {step}"
            warnings.warn(printable(message), TrainingWarning, stacklevel=6)
        draft = folders.start_draft(self._folder)
        stack.callback(folders.delete, draft)  # if it is still there
        return draft

    def _find_newest(self) -> tuple[tuple[Path, Manifest] | None, PassedOver]:
        """Only sizes are checked. To read a large save twice would keep the other ranks waiting for minutes."""
        passed_over: PassedOver = []
        for path in folders.newest_first(self._folder):
            try:
                manifest = Manifest.read(path)
                problems = list(manifest.damaged_files(path).values())
            except CorruptFileError as error:
                problems = [str(error)]
            if not problems:
                return (path, manifest), passed_over
            passed_over.append((path, "; ".join(problems)))
        return None, passed_over
