"""Threads, forks, signals and full disks, each in a fresh process whose streams are buffered or not."""

import sys

import pytest

from tests.testing.test_settings import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and counts descriptors in /proc")

PRELUDE = """
import asyncio, contextlib, ctypes, gc, io, itertools, logging, multiprocessing
import os, resource, signal, subprocess, sys, threading, time
from toolkit.testing import CaptureStd

def state():
    files = [os.fstat(descriptor).st_ino for descriptor in (1, 2)]
    return sys.stdout, sys.stderr, files, "write" in vars(sys.__stdout__), "write" in vars(sys.__stderr__.buffer)

def live_objects():
    gc.collect()
    # Python's cache of attribute lookups keeps up to 4,096 names alive, and their number varies by hundreds.
    (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()
    return sys.getallocatedblocks()

@contextlib.contextmanager
def chatter(say):
    stop, numbers = threading.Event(), itertools.count()
    def work():
        while not stop.is_set():
            say(next(numbers))
    sys.setswitchinterval(1e-4)  # threads change places more often, and wait less for one another
    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield numbers
    finally:
        stop.set()
        thread.join()
"""


@pytest.fixture(params=[[], ["-u"]], ids=["buffered", "unbuffered"])
def run(request):
    return lambda code: python(*request.param, "-c", PRELUDE + code)


def test_1500_blocks_beside_a_printing_thread_leak_nothing(run):
    code = """
def blocks(count):
    with chatter(lambda number: print("step", number, "loss", 0.5)):
        for _ in range(count):
            with CaptureStd(replay=False):
                pass
    sys.stdout.flush()  # it keeps an object for each write until then
    return len(os.listdir("/proc/self/fd")), live_objects()

os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
descriptors, objects = blocks(100)
descriptors_after, objects_after = blocks(1500)
assert descriptors_after == descriptors
assert objects_after - objects < 100, objects_after - objects
"""
    assert run(code).stderr == ""


def test_a_new_stream_around_each_block_leaks_nothing(run):
    code = """
def blocks(count):
    for _ in range(count):
        with contextlib.redirect_stdout(io.StringIO()), CaptureStd():
            print("text")
    return live_objects()

objects = blocks(50)
print(blocks(1000) - objects)
"""
    assert int(run(code).stdout) < 100


def test_a_stream_left_behind_by_a_block_is_not_freed_under_a_printing_thread(run):
    code = """
class Slow:
    def write(self, text):
        started.set()
        resume.wait()
    def __del__(self):
        os.write(2, b"freed;")

started, resume = threading.Event(), threading.Event()
with CaptureStd():
    sys.stdout = Slow()
    thread = threading.Thread(target=print, args=("a", "b"))
    thread.start()
    started.wait()
resume.set()
thread.join()
os.write(2, b"printed;")
os._exit(0)
"""
    assert run(code).stderr == "printed;"


@pytest.mark.parametrize("say", ["sys.stdout.write(f'{n}\\n')", "kept.write(f'{n}\\n')", "logging.error(n)"])
def test_each_line_of_another_thread_comes_out_once(run, say):
    code = f"""
with CaptureStd():
    kept = sys.stdout
    logging.basicConfig(stream=sys.stdout, format="%(message)s")
with chatter(lambda n: {say}) as numbers:
    for _ in range(150):
        with CaptureStd():
            time.sleep(0)
print(next(numbers), file=sys.stderr)
"""
    result = run(code)
    assert int(result.stderr) > 0
    assert sorted(map(int, result.stdout.split())) == list(range(int(result.stderr)))


def test_threads_that_all_capture(run):
    code = """
def work(name):
    for i in range(100):
        with CaptureStd() as captured:
            sys.stdout.write(f"{name}{i}\\n")
            time.sleep(0)
        assert captured.out.split().count(f"{name}{i}") == 1

before = state(), os.listdir("/proc/self/fd")
threads = [threading.Thread(target=work, args=(name,)) for name in "abcd"]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
assert (state(), os.listdir("/proc/self/fd")) == before
"""
    result = run(code)
    assert result.stderr == ""
    assert sorted(result.stdout.split()) == sorted(f"{name}{i}" for name in "abcd" for i in range(100))


@pytest.mark.parametrize(
    "write",
    [
        "sys.stdout.write('x' * 50000)",
        "sys.stdout.buffer.write(b'x' * 50000)",
        "os.write(1, b'x' * 50000)",
        "ctypes.CDLL(None).printf(b'x' * 50000)",
        "logging.error('x' * 50000)",
    ],
)
def test_a_full_file_is_an_error(run, write):
    code = f"""
resource.setrlimit(resource.RLIMIT_FSIZE, (10000, 10000))
try:
    with CaptureStd(replay=False):
        {write}
except OSError as error:
    print(error)
"""
    assert "File too large" in run(code).stdout


def test_signals_do_not_cut_the_replay_short(run):
    code = """
signal.signal(signal.SIGALRM, lambda *_: None)
with CaptureStd():
    print("x" * 20_000_000, end="")
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
signal.setitimer(signal.ITIMER_REAL, 0)
"""
    assert len(run(code).stdout) == 20_000_000


def test_a_forked_child_replays_nothing_and_gets_its_streams_back(run):
    code = """
with CaptureStd() as captured:
    print("once")
    child = os.fork()
    if child:
        os.waitpid(child, 0)
        print("parent")
    else:
        with CaptureStd():
            print("child")
print(repr(captured.out) if child else "child, after")
"""
    assert run(code).stdout == "child, after\nonce\nchild\nparent\n'once\\nchild\\nparent\\n'\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_multiprocessing(run, method):
    code = f"""
with CaptureStd():
    print("before")
    process = multiprocessing.get_context("{method}").Process(target=print, args=("child",))
    process.start()
    process.join()
    print("after")
"""
    assert run(code).stdout == "before\nchild\nafter\n"


def test_forking_while_another_thread_opens_and_closes_blocks(run):
    code = """
def capture(number):
    with CaptureStd(replay=False) as captured:
        print(number)
    return captured.out

with chatter(capture):
    for _ in range(20):
        child = os.fork()
        if not child:
            signal.alarm(20)
            os._exit(capture("mine") != "mine\\n")
        assert os.waitpid(child, 0)[1] == 0
print("done")
"""
    assert run(code).stdout == "done\n"


def test_ctrl_c_at_any_point_leaves_the_streams_as_they_were(run):
    """Python looks for signals as a function starts and after a call into C, which is where a profiler is told too."""
    code = """
def interrupt_at(step):
    steps = itertools.count()
    def profile(frame, event, _):
        if event in ("call", "c_return") and next(steps) == step:
            raise KeyboardInterrupt
    sys.setprofile(profile)
    try:
        with CaptureStd(replay=False):
            print(end="")
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(steps) > step

with CaptureStd():  # tempfile holds a lock of its own on first use, which an interruption would never release
    pass
before, step = state(), 0
while interrupt_at(step):
    assert state() == before, step
    step += 1
with CaptureStd():
    print(step)
"""
    result = run(code)
    assert int(result.stdout) > 0
    assert result.stderr == ""


def test_ctrl_c_during_the_last_operation_of_a_block(run):
    code = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
text = "x" * 100_000_000
try:
    with CaptureStd() as captured:
        print("so far")
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        found = "xy" in text
    time.sleep(10)
except KeyboardInterrupt:
    print("interrupted", repr(captured.out))
"""
    assert run(code).stdout == "so far\ninterrupted 'so far\\n'\n"


def test_a_child_that_outlives_the_block_writes_to_the_real_stream(run):
    code = """
with CaptureStd(replay=False), CaptureStd():
    child = subprocess.Popen("read line; echo late; echo error > /dev/stderr", shell=True, stdin=subprocess.PIPE)
child.communicate(b"\\n")
"""
    result = run(code)
    assert (result.stdout, result.stderr) == ("late\n", "error\n")


def test_a_crash_loses_no_text(run):
    code = """
with CaptureStd():
    print("outer")
    with CaptureStd():
        os.write(1, b"inner")
        os._exit(0)
"""
    assert run(code).stdout == "outer\ninner"


def test_the_helper_is_no_child_and_is_replaced_once_it_has_gone(run):
    code = """
from toolkit.testing import _relay
for text in "ab":
    with CaptureStd():
        print(text * 100_000)
    _relay._address[-1] += b"gone"
try:
    os.wait()
except ChildProcessError:
    print("none")
"""
    assert run(code).stdout.split() == ["a" * 100_000, "b" * 100_000, "none"]
