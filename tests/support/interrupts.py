"""Pressing Ctrl-C at every line of a call."""

import itertools
import re
import sys


def assert_all_or_nothing(make, call, observe, files):
    """Interrupt `call(*make())` at each line that it runs in the matching `files`, on its first two visits.

    Each time, `observe` must see the state from before or after a whole call, and a second call must finish the job.
    """
    before = observe(*make())
    whole, lines = make(), []
    _traced(call, whole, files, lines.append)
    after = observe(*whole)
    assert before != after
    seen = []
    for target, line in enumerate(lines):
        if lines[:target].count(line) > 1:
            continue
        counter, arguments = itertools.count(), make()

        def interrupt(_, counter=counter, target=target):
            if next(counter) == target:
                raise KeyboardInterrupt

        try:
            _traced(call, arguments, files, interrupt)
        except KeyboardInterrupt:
            state = observe(*arguments)
            assert state in (before, after), line
            seen.append(state == after)
            call(*arguments)
        assert observe(*arguments) == after, line
    assert set(seen) == {False, True}


def _traced(call, arguments, files, on_line):
    def trace(frame, event, _):
        if not re.search(files, frame.f_code.co_filename):
            return None
        if event == "line":
            on_line((frame.f_code.co_filename, frame.f_lineno))
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        call(*arguments)
    finally:
        sys.settrace(earlier)
