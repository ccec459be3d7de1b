"""When to try a request again, and how long to wait first."""

import logging
from collections.abc import Callable
from typing import TypeVar

from toolkit.errors import CorruptFileError, UnreachableError
from toolkit.hub._transfer.failures import BusyError
from toolkit.hub._transfer.parallel import raise_if_interrupted, sleep

T = TypeVar("T")

log = logging.getLogger("toolkit.hub")
# Quick retries have a logger of their own, since they are the only messages that the command hides.
_retry_log = logging.getLogger("toolkit.hub.retries")

_PAUSES = (0.5, 1.0, 2.0, 4.0)
_LONGEST_WAIT_SECONDS = 600  # twice the Hub's rate-limit window (huggingface.co/docs/hub/rate-limits)
_CORRUPT_ATTEMPTS = 3  # fewer than for an outage, since each is a whole download


def retry(attempt: Callable[[], T], bytes_received: Callable[[], int] = lambda: 0) -> T:
    """Call `attempt` until it neither finds the server unreachable nor receives a corrupt file, a few times at most.

    An attempt that takes `bytes_received()` further than ever starts the count of outages anew.
    """
    outages = 0
    corruptions = 0
    furthest = bytes_received()
    while True:
        try:
            return attempt()
        except CorruptFileError as error:
            corruptions += 1
            if corruptions == _CORRUPT_ATTEMPTS:
                raise CorruptFileError(f"{error}. Gave up after {corruptions} attempts") from None
            _retry_log.warning("%s. Trying again", error)
        except UnreachableError as error:
            if bytes_received() > furthest:
                furthest = bytes_received()
                outages = 0
            _back_off(error, outages)
            outages += 1


def _back_off(error: UnreachableError, earlier_outages: int) -> None:
    """Sleep until the next attempt is due, or raise if there should be none."""
    import random

    raise_if_interrupted()  # a transfer that Ctrl-C aborted fails like any other
    asked = error.retry_after if isinstance(error, BusyError) else 0
    if asked > _LONGEST_WAIT_SECONDS:
        raise UnreachableError(
            f"{error}, and asks for a wait of {asked} s; the limit is {_LONGEST_WAIT_SECONDS} s. Try again later"
        ) from None
    if earlier_outages == len(_PAUSES):
        raise UnreachableError(f"{error}. Gave up after {earlier_outages + 1} attempts") from None
    # Ranks spread out their retries, without drawing from the generator that the user has seeded.
    pause = _PAUSES[earlier_outages] * random.SystemRandom().uniform(0.75, 1.25)
    if asked:
        log.warning("%s. Waiting %d s, as it asks", error, asked)
    else:
        _retry_log.warning("%s. Trying again in %.1f s", error, pause)
    sleep(asked + pause)
