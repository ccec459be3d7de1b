"""What the callbacks share."""

import functools
import traceback
import warnings
from collections.abc import Callable
from typing import Self

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from toolkit._backends.transformers import EPOCH_METHODS
from toolkit.errors import TrainingWarning


class WatchingCallback(TrainerCallback):
    """A callback that has hooks on the model during a run, and removes them however the run ends.

    The Trainer tells its callbacks nothing after an exception or Ctrl-C, so its `train` is wrapped, on that instance.
    """

    def __init__(self) -> None:
        self._attached = False
        self._trainer: Trainer | None = None  # during a run

    def attach(self, trainer: Trainer) -> Self:
        """Add this callback to `trainer`, ahead of its reporters and of any other callback."""
        callbacks = trainer.callback_handler.callbacks
        callbacks[:] = [self, *(callback for callback in callbacks if callback is not self)]
        self._attached = True
        _close_callbacks_after(trainer, "train")
        return self

    def on_init_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        if (trainer := _calling_trainer()) is not None:
            _close_callbacks_after(trainer, "train")

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: object
    ) -> None:
        self.close()

    def close(self) -> None:
        """Remove the hooks. The end of a run calls this."""
        raise NotImplementedError

    def _add_to_log(self, figures: dict[str, float], state: TrainerState, logs: dict[str, float]) -> None:
        logs.update(figures)
        if state.log_history:
            state.log_history[-1].update(figures)  # the Trainer copied the logs there before calling us

    def _warn(self, state: TrainerState, message: str) -> None:
        if state.is_world_process_zero:
            warnings.warn(message, TrainingWarning, stacklevel=3)

    def _begin_run(self) -> None:
        self.close()  # the Trainer starts again after running out of memory, to find a batch size
        trainer = self._trainer = _calling_trainer()
        if trainer is not None and not isinstance(vars(trainer).get("train"), _ClosingOnError):
            # This callback came by `add_callback`, and `train` is running already, so its parts are wrapped too.
            for name in ("train", *EPOCH_METHODS):
                _close_callbacks_after(trainer, name)
            _close_callbacks_after(trainer, "call_event", trainer.callback_handler)


class _ClosingOnError:
    def __init__(self, trainer: Trainer, method: Callable[..., object]) -> None:
        functools.update_wrapper(self, method)
        self._trainer = trainer
        self._method = method

    def __call__(self, *args: object, **kwargs: object) -> object:
        try:
            return self._method(*args, **kwargs)
        except BaseException:
            for callback in self._trainer.callback_handler.callbacks:
                if isinstance(callback, WatchingCallback):
                    callback.close()
            raise


def _close_callbacks_after(trainer: Trainer, name: str, owner: object = None) -> None:
    """Wrap this method of the trainer, or of the `owner` within it."""
    owner = trainer if owner is None else owner
    method = getattr(owner, name, None)
    if method is not None and not isinstance(method, _ClosingOnError):
        setattr(owner, name, _ClosingOnError(trainer, method))


def _calling_trainer() -> Trainer | None:
    """The Trainer that has sent the present event. It does not pass itself."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((caller for caller in callers if isinstance(caller, Trainer)), None)
