"""In this process. test_settings.py runs the same tests under each way of starting pytest."""

import asyncio
import contextlib
import contextvars
import ctypes
import io
import itertools
import logging
import os
import random
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
from tqdm import tqdm

from toolkit.testing import CaptureStd, CaptureStderr, CaptureStdout

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="calls a POSIX libc and shell")


def printf(text):
    ctypes.CDLL(None).printf(b"%s", text)


@pytest.fixture
def logger():
    logger = logging.getLogger(__name__)
    logger.propagate = False
    yield logger
    logger.handlers.clear()


@pytest.fixture(params=["as pytest leaves them", "without descriptors"])
def streams(request):
    """Call this in the test, since pytest sets the streams anew after the fixtures have run."""

    @contextlib.contextmanager
    def notebook():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            yield

    return notebook if request.param == "without descriptors" else contextlib.nullcontext


def test_every_writer_in_the_order_written(streams, logger):
    with streams():
        early = sys.stdout
        logger.addHandler(logging.StreamHandler(sys.stdout))
        with CaptureStd(replay=False) as captured:
            print("print", end=" ")
            printf(b"printf ")
            os.write(1, b"descriptor ")
            sys.stdout.buffer.write(b"buffer ")
            early.write("early ")
            os.write(sys.stdout.fileno(), b"fileno ")
            sys.__stdout__.write("original ")
            sys.__stdout__.buffer.write(b"bytes ")
            subprocess.run(["printf", "child "], check=True)
            subprocess.run(["printf", "given "], stdout=sys.stdout, check=True)
            (thread := threading.Thread(target=sys.stdout.writelines, args=(["thr", "ead "],))).start()
            thread.join()
            logger.error("logging")
            printf(b"unflushed")
    expected = "print printf descriptor buffer early fileno original bytes child given thread logging\nunflushed"
    assert (captured.out, captured.err) == (expected, "")


def test_stderr_is_as_written_and_stdout_resolved(streams):
    with streams(), CaptureStd(replay=False) as captured:
        for stream in (sys.stdout, sys.stderr):
            stream.write("1\r2\r\nü\n")
            stream.buffer.write(b"\xff\xfe ok")
    assert captured.err == "1\r2\r\nü\n\ufffd\ufffd ok"
    assert captured.out == "2\nü\n\ufffd\ufffd ok"
    assert repr(captured) == f"stdout: {captured.out}\nstderr: {captured.err}\n"


def test_progress_bars(streams):
    with streams():
        early = tqdm(total=2, mininterval=0, bar_format="early {n}")
        with CaptureStd(replay=False) as captured:
            early.update(2)
            early.close()
            list(tqdm(range(3), file=sys.stdout, mininterval=0, bar_format="bar {n}"))
    assert captured.out == "bar 3\n"
    assert captured.err.endswith("\rearly 2\n")


def test_text_still_buffered_from_before_is_left_out():
    print("python", end="")
    sys.__stdout__.write("original")
    printf(b"c")
    with CaptureStdout(replay=False) as captured:
        print("inside")
    assert captured.out == "inside\n"


def test_c_may_write_a_lot_while_it_holds_the_gil():
    data = b"x" * (8 << 20)
    with CaptureStdout(replay=False) as captured:
        ctypes.PyDLL(None).write(1, data, ctypes.c_size_t(len(data)))
    assert captured.out == data.decode()


def test_threads_lose_nothing():
    def work(letter):
        for _ in range(500):
            sys.stdout.write(f"{letter}\n")

    threads = [threading.Thread(target=work, args=(letter,)) for letter in "abcd"]
    with CaptureStdout(replay=False) as captured:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert sorted(captured.out.split()) == sorted("abcd" * 500)


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere /dev/stdout is the descriptor itself")
@pytest.mark.parametrize("operator", [">", ">>", "| cp /dev/stdin"])
def test_a_child_that_opens_dev_stdout(operator):
    with CaptureStdout(replay=False) as captured:
        print("a")
        subprocess.run(f"echo b {operator} /dev/stdout", shell=True, check=True)
        print("c")
    assert captured.out == "a\nb\nc\n"


@pytest.mark.parametrize(("replay", "expected"), [(True, "1\n2\n3\n4\n"), (False, "1\n4\n")])
def test_nesting(streams, replay, expected):
    with streams(), CaptureStd(replay=False) as outer:
        print(1)
        held = sys.stdout
        with CaptureStdout(replay=replay) as inner:
            held.write("2\n")
            printf(b"3\n")
            print("error", file=sys.stderr)
        print(4)
    assert (inner.out, outer.out, outer.err) == ("2\n3\n", expected, "error\n")


def test_replay_is_as_written_and_happens_once(capfd):
    with CaptureStd():
        print("1\r2")
        os.write(2, b"error")
    with CaptureStd(replay=False):
        print("silent")
    assert capfd.readouterr() == ("1\r2\n", "error")


def test_replay_to_a_stream_with_a_narrow_encoding():
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "cp1252")) as stream, CaptureStdout() as captured:
        print("é猫")
    assert (captured.out, stream.buffer.getvalue()) == ("é猫\n", b"\xe9\\u732b\n")


@pytest.mark.parametrize("seed", range(3))
def test_any_bytes_are_replayed_unchanged(capfdbinary, seed):
    data = random.Random(seed).randbytes(100_000)
    with CaptureStdout() as captured, CaptureStdout():
        sys.stdout.buffer.write(data)
    assert capfdbinary.readouterr().out == data
    assert "\ufffd" in captured.out


def state():
    files = [(os.fstat(descriptor).st_ino, os.get_inheritable(descriptor)) for descriptor in (1, 2)]
    shadowed = ["write" in vars(stream) for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stdout__.buffer)]
    return sys.stdout, sys.stderr, files, shadowed, sorted(Path("/dev/fd").iterdir())


def test_an_exception_restores_everything_and_keeps_the_text(streams):
    def fail():
        print("so far")
        sys.stdout.close()
        sys.stderr = None
        raise KeyboardInterrupt

    with streams():
        before = state()
        with pytest.raises(KeyboardInterrupt), CaptureStd() as captured:
            fail()
        assert state() == before
    assert captured.out == "so far\n"


def test_a_failure_to_enter_restores_everything(monkeypatch):
    files = [tempfile.TemporaryFile]

    def only_one(**kwargs):
        if not files:
            raise OSError("no space left")
        return files.pop()(**kwargs)

    monkeypatch.setattr(tempfile, "TemporaryFile", only_one)
    before = state()
    with pytest.raises(OSError, match="no space"), CaptureStd():
        pass
    assert state() == before


def test_a_handler_made_inside_works_afterwards_and_in_the_next_block(logger):
    with contextlib.redirect_stderr(io.StringIO()) as real:
        with CaptureStderr(replay=False) as first:
            logger.addHandler(logging.StreamHandler())
            logger.error("one")
        logger.error("two")
        with CaptureStderr(replay=False) as second:
            logger.error("three")
        logger.error("four")
    assert (first.err, second.err, real.getvalue()) == ("one\n", "three\n", "two\nfour\n")
    real.close()
    with contextlib.redirect_stderr(io.StringIO()) as successor:
        logger.error("five")
    assert successor.getvalue() == "five\n"


def test_a_handler_older_than_the_present_stream(logger, request):
    if request.config.getoption("capture") in ("sys", "tee-sys"):
        pytest.skip("nothing ties pytest's in-memory stream to the descriptor")
    logger.addHandler(logging.StreamHandler())
    with contextlib.redirect_stderr(io.StringIO()), CaptureStderr(replay=False) as captured:
        logger.error("found")
    assert captured.err == "found\n"


def test_handlers_for_other_streams_are_left_alone(logger, tmp_path):
    with (tmp_path / "log").open("w") as file:
        logger.addHandler(logging.StreamHandler(file))
        with CaptureStd() as captured:
            logger.error("kept")
    assert (captured.out, captured.err, (tmp_path / "log").read_text()) == ("", "", "kept\n")


def test_one_object_as_both_streams():
    both = io.StringIO()
    with contextlib.redirect_stdout(both), contextlib.redirect_stderr(both), CaptureStdout(replay=False) as captured:
        print("out")
        print("err", file=sys.stderr)
    assert (captured.out, both.getvalue()) == ("out\n", "err\n")


def test_a_wrapper_installed_in_the_block_is_flushed():
    with CaptureStdout(replay=False) as captured:
        sys.stdout = io.TextIOWrapper(sys.stdout.buffer, "utf-8")
        print("wrapped")
    assert captured.out == "wrapped\n"


def test_reading_what_is_not_there_is_an_error():
    captured = CaptureStdout(replay=False)
    for word in ("first", "second"):
        with captured:
            print(word)
            with pytest.raises(RuntimeError, match="after the with block"):
                _ = captured.out
            with pytest.raises(RuntimeError, match="capturing already"), captured:
                pass
            assert repr(captured) == "stdout: <not captured yet>\n"
        assert captured.out == f"{word}\n"
    with pytest.raises(RuntimeError, match="does not capture stderr"):
        _ = captured.err


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_blocks_may_end_in_any_order(order):
    with contextlib.redirect_stdout(io.StringIO()) as real:
        before, captures, expected = state(), [CaptureStd() for _ in order], {}
        for number, capture in enumerate(captures):
            contextvars.Context().run(capture.__enter__)  # as a thread of its own would
            expected[number] = ""
            os.write(1, b"+%d" % number)
            expected = {key: f"{text}+{number}" for key, text in expected.items()}
        for number in order:
            print(f"-{number}", end="")
            expected = {key: f"{text}-{number}" for key, text in expected.items()}
            captures[number].__exit__(None, None, None)
            assert captures[number].out == expected.pop(number)
        assert state() == before
    assert real.getvalue() == "+0+1+2" + "".join(f"-{number}" for number in order)


@pytest.mark.parametrize(("replay", "replayed"), [(True, "a b both last "), (False, "")])
def test_overlapping_tasks_inside_a_block(streams, replay, replayed):
    async def first():
        with CaptureStd(replay=replay) as captured:
            print("a", end=" ")
            await asyncio.sleep(0)
            print("both", end=" ")
        return captured.out

    async def second():
        with CaptureStd(replay=replay) as captured:
            print("b", end=" ")
            await asyncio.sleep(0)
            print("last", end=" ")
        return captured.out

    async def both():
        return await asyncio.gather(first(), second())

    with streams(), CaptureStd(replay=False) as outer:
        assert asyncio.run(both()) == ["a b both ", "b both last "]
    assert outer.out == replayed


def test_a_silent_block_in_another_thread_takes_nothing_away():
    def work():
        with CaptureStd(replay=False):
            print("meanwhile")

    with CaptureStd(replay=False) as captured:
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    assert captured.out == "meanwhile\n"


@pytest.mark.parametrize("order", ["capture, redirect", "redirect, capture"])
def test_a_block_that_outlives_another_and_its_redirect(order):
    before, outliving = state(), CaptureStd()
    managers = {"capture": CaptureStd(), "redirect": contextlib.redirect_stdout(io.StringIO())}
    outer, inner = (managers[name] for name in order.split(", "))
    with outer, inner:
        outliving.__enter__()
    outliving.__exit__(None, None, None)
    assert state() == before


def test_an_inner_block_replays_to_the_stream_that_it_found():
    with CaptureStd(replay=False) as outer, contextlib.redirect_stdout(io.StringIO()) as between, CaptureStd():
        print("text")
    assert (outer.out, between.getvalue()) == ("", "text\n")


def test_a_kept_stream_keeps_its_own_destination():
    with contextlib.redirect_stdout(io.StringIO()) as first, CaptureStd():
        kept, kept_write = sys.stdout, sys.stdout.write
    with contextlib.redirect_stdout(io.StringIO()) as second:
        with CaptureStd(replay=False) as captured:
            kept_write("inside")
        kept.writelines(["a", "b"])
        kept_write("c")
    assert (first.getvalue(), second.getvalue(), captured.out) == ("abc", "", "inside")


def test_a_kept_stream_that_is_put_back_in_place_does_not_loop(capfd):
    with contextlib.redirect_stdout(io.StringIO()) as gone, CaptureStd():
        kept = sys.stdout
    gone.close()
    with contextlib.redirect_stdout(kept):
        print("text")
    assert capfd.readouterr().out == "text\n"


def test_closing_or_detaching_the_stream_spoils_no_later_block():
    for spoil in ("close", "detach", "flush"):
        with CaptureStdout(replay=False) as captured:
            print(spoil)
            sys.stdout.buffer.close()
            getattr(sys.stdout, spoil)()
        assert captured.out == f"{spoil}\n"
