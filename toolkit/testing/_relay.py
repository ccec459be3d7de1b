"""The helper process that empties the pipes behind captured streams. This file is also its script.

A captured descriptor has to lead to a pipe: a child that opens /dev/stderr, as the shell's `>` does, would truncate a
file. A full pipe blocks its writers, and a thread cannot be trusted to empty it, since C code may write while it holds
the GIL. So a helper, started on demand, copies each pipe into its capture's file. The capturing process does the
same when it wants the text, under a lock on the file, and so never has to wait for an answer.

When a capture ends, it tells the helper how much of the file it has read. The rest, and whatever children write later,
goes to the real stream. If the process dies first, that is all of the text. The helper exits once it is idle.
"""

import contextlib
import fcntl
import io
import os
import select
import socket
import struct
import subprocess
import sys
import threading
import time

_READ_BYTES = 2**20  # the most that a pipe holds
_IDLE_SECONDS = 2.0  # how long the helper waits for another capture
_address: list[bytes] = []  # of the latest helper's socket


class Relay:
    """A pipe that is emptied into `file`, and after `close` into the descriptor `destination`."""

    def __init__(self, file: int, destination: int) -> None:
        self._file = file
        fcntl.fcntl(file, fcntl.F_SETFL, os.O_APPEND)
        self._process = os.getpid()
        reader, writer = os.pipe()
        self._reader, self._writer = io.FileIO(reader, "r"), io.FileIO(writer, "w")
        os.set_blocking(self._reader.fileno(), False)
        self._control = _connect()
        self._send(b".", reader, file, destination)

    def fileno(self) -> int:
        return self._writer.fileno()

    def drain(self) -> None:
        _drain(self._reader.fileno(), self._file)

    def write_error(self) -> OSError | None:
        """Why the file takes no more, if so."""
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX)
            size = os.fstat(self._file).st_size
            try:
                os.write(self._file, b"\n")
            finally:
                os.ftruncate(self._file, size)
        except OSError as error:
            return error
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)
        return None

    def close(self, bytes_read: int, destination: int) -> None:
        if self._process == os.getpid():  # a forked child leaves the capture to its parent
            with contextlib.suppress(OSError):  # an interruption may have closed it already
                self._send(bytes_read.to_bytes(8), destination)
        for end in (self._control, self._writer, self._reader):
            end.close()

    def _send(self, message: bytes, *descriptors: int) -> None:
        rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(descriptors)}i", *descriptors))
        self._control.sendmsg([message], [rights], socket.MSG_NOSIGNAL)


def _drain(pipe: int, file: int) -> int | None:
    """Move what the pipe holds to the file. Returns how much, or None once the pipe has no writer."""
    try:
        fcntl.lockf(file, fcntl.LOCK_EX)
        data = os.read(pipe, _READ_BYTES)
        _write(file, data)
    except BlockingIOError:
        return 0
    finally:
        fcntl.lockf(file, fcntl.LOCK_UN)
    return len(data) or None


def _write(descriptor: int, data: bytes) -> None:
    """A failure must not block the pipe's writers. If the disk is full, the capture finds that out as it ends."""
    view = memoryview(data)
    with contextlib.suppress(OSError):
        while view:
            view = view[os.write(descriptor, view) :]


def _connect() -> socket.SocketType:
    """A connection to the helper, which is started if none is listening. No descriptor is kept between captures."""
    connection = _new_socket()
    if _address and connection.connect_ex(_address[-1]) == 0:
        _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user == os.geteuid():  # anyone may take an address that the helper has given up
            return connection
    connection.close()

    with contextlib.closing(_new_socket()) as listener:
        listener.bind(f"\0toolkit-capture-{os.urandom(16).hex()}")
        listener.listen(16)
        connection = _new_socket()
        connection.connect(listener.getsockname())
        command = [sys.executable, "-I", "-S", __file__]
        null = subprocess.DEVNULL
        subprocess.check_call(command, stdin=listener.fileno(), stdout=null, stderr=null, start_new_session=True)
        _address[:] = [listener.getsockname()]
    return connection


def _new_socket() -> socket.SocketType:
    unix_socket = socket.SocketType(socket.AF_UNIX)  # gevent and pytest plugins replace `socket.socket`
    unix_socket.setblocking(True)
    return unix_socket


def _serve() -> None:
    listener = socket.socket(fileno=0)
    listener.settimeout(_IDLE_SECONDS)
    _accept_all(listener)
    listener.shutdown(socket.SHUT_RD)  # refuses new connections, but keeps those that came at the last moment
    listener.setblocking(False)
    _accept_all(listener)


def _accept_all(listener: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while True:
            connection, _ = listener.accept()
            threading.Thread(target=_relay, args=[connection]).start()


def _relay(connection: socket.socket) -> None:
    """One capture of one stream, from its start until its pipe has no writer."""
    with connection:
        _, (pipe, file, destination), _, _ = socket.recv_fds(connection, 1, 3)
        events = select.poll()
        events.register(pipe, select.POLLIN)
        events.register(connection, select.POLLIN)
        while connection.fileno() not in dict(events.poll()) and (moved := _drain(pipe, file)) is not None:
            if moved < select.PIPE_BUF:  # let small writes gather, or each would cost its writer a wake-up
                time.sleep(0.001)
        events.unregister(connection)
        bytes_read, newer_destination, _, _ = socket.recv_fds(connection, 8, 1)  # both empty if the process died
    if newer_destination:
        os.close(destination)
        (destination,) = newer_destination

    offset = int.from_bytes(bytes_read)
    while data := os.pread(file, _READ_BYTES, offset):
        _write(destination, data)
        offset += len(data)
    os.close(file)
    while events.poll():
        with contextlib.suppress(BlockingIOError):  # a forked child may have drained it first
            data = os.read(pipe, _READ_BYTES)
            if not data:
                break
            _write(destination, data)
    os.close(pipe)
    os.close(destination)


if __name__ == "__main__" and os.fork() == 0:  # as an orphan, it is no child for the user's `os.wait` to wait for
    _serve()
