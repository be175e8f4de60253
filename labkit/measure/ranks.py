"""Running a function on real gloo ranks, from a notebook cell or a script.

The caller never forks, since a fork hangs once torch has used its threads, and its main module is never
imported again, so a script needs no main guard. A launcher process (`launcher.py`) starts the ranks, and
stays for the next call. The job, the rendezvous and the results are files in a private temporary folder.
"""

import atexit
import contextlib
import json
import linecache
import marshal
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from labkit.errors import InputError

MAX_RANKS = 32
# Elsewhere a fork is missing (Windows) or unsafe (macOS), and each rank imports torch for itself.
_START_METHOD = "fork" if sys.platform == "linux" else "spawn"
_START_UP_SECONDS = 300
_GRACE_SECONDS = 0.5  # after the first sign of trouble, for the other ranks to say what happened to them
_STACK_SECONDS = 10  # after a timeout, for each rank to write down where it is, on a busy machine
_DEADLOCK_SECONDS = 2.0  # for which every rank must stay blocked; longer than the launcher's IDLE_SECONDS
_POLL_SECONDS = 0.02
_LOG_TAIL = 4000  # characters
_KILLED = -9  # the exit code after SIGKILL, which the kernel sends when memory runs out

T = TypeVar("T")


def run_ranks(
    function: Callable[..., T], ranks: int = 2, *, args: Sequence[object] = (), timeout: float = 120
) -> list[T]:
    """Call `function(*args)` in `ranks` processes on this machine, and return their results in rank order.

    Each starts with the default process group ready (gloo, on loopback), one thread and torch's seed at 0.
    Its default device is the CPU, for `fully_shard` too, whatever accelerator torch was built for.
    The function, the globals that it uses and its result are copied, so changes on one side are not seen on
    the other. What the ranks print is shown at the end, rank by rank; their warnings are not.

    If a rank raises or dies, this raises RuntimeError with that rank's traceback. If the ranks wait for each
    other in vain, or have not all returned `timeout` seconds after start-up, it raises TimeoutError with the
    line that each is stuck on. A collective that does not match is named, with each rank's arguments.

    Processes that the ranks start end with them. On Linux with no GPU, transformers is imported once for all
    calls, so it reads its `HF_*` variables only at the first that uses it.
    """
    _check(function, ranks, args, timeout)
    with _lock, _private_folder() as name, _private_folder(_home_for_store()) as store_folder:
        folder = Path(name)
        launcher = _launcher()  # first, so that it imports torch while this process does
        _write_job(folder, function, args, timeout=timeout, store=os.path.join(store_folder, "store"))
        try:
            launcher.ask("start", name, ranks)
            error = _watch(launcher, folder, ranks, timeout)
            launcher.ask("stop")
        except BaseException:  # an interrupt may have cut a request in half, so the launcher goes too
            launcher.close()
            raise
        finally:
            for rank in range(ranks):
                sys.stdout.write(_read(folder, rank, "stdout"))
                sys.stderr.write(_read(folder, rank, "stderr"))
        if error:
            raise error
        import torch

        return [torch.load(folder / f"{rank}.result", weights_only=False) for rank in range(ranks)]


def _private_folder(inside: str | None = None) -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(prefix="labkit-ranks-", dir=inside, ignore_cleanup_errors=True)


def _home_for_store() -> str:
    """A folder for the rendezvous file. On Windows, torch's FileStore opens only ASCII paths."""
    usual = tempfile.gettempdir()
    if sys.platform != "win32":
        return usual
    for folder in (usual, os.environ.get("PUBLIC", ""), os.environ.get("PROGRAMDATA", "")):
        if folder.isascii() and os.access(folder, os.W_OK):
            return folder
    raise InputError(
        f"The ranks cannot meet in {usual}, since torch opens only ASCII paths on Windows. "
        "Set the environment variable TMP to a folder such as C:\\Temp."
    )


def _check(function: object, ranks: object, args: object, timeout: object) -> None:
    if not callable(function):
        raise InputError("run_ranks needs a function. Pass it uncalled, as in run_ranks(train, args=(3,)).")
    if isinstance(ranks, bool) or not isinstance(ranks, int) or not 1 <= ranks <= MAX_RANKS:
        raise InputError(
            f"ranks={ranks!r} must be a whole number from 1 to {MAX_RANKS}, since each is a process. "
            "For more, use labkit.trace."
        )
    if not isinstance(args, tuple | list):
        raise InputError("args must be a tuple of the function's arguments. For just one, write args=(x,).")
    if not isinstance(timeout, int | float) or not timeout > 0:
        raise InputError(f"timeout={timeout!r} must be a number of seconds above 0.")


def _write_job(folder: Path, function: Callable[..., object], args: Sequence[object], **job: object) -> None:
    import cloudpickle
    import torch

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, value: object) -> object:
            if isinstance(value, types.CodeType):  # cloudpickle would drop its file name
                return marshal.loads, (marshal.dumps(value),)
            return super().reducer_override(value)

    pickler = types.SimpleNamespace(__name__="cloudpickle", Pickler=Pickler)
    try:
        torch.save((function, tuple(args)), folder / "call", pickle_module=pickler)
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(
            f"The function, an argument or a global that it uses cannot be sent to the ranks ({error}). "
            "Make that object inside the function."
        ) from None
    # A cell has no file, so its text travels too, for tracebacks and for the source lines in a profile.
    cells = {name: entry for name, entry in linecache.cache.copy().items() if entry[1:2] == (None,)}
    job |= {"path": sys.path, "cwd": os.getcwd(), "env": dict(os.environ), "cells": cells}
    job["modules"] = list(sys.modules)
    (folder / "job").write_bytes(pickle.dumps(job))


def _watch(launcher: "_Launcher", folder: Path, ranks: int, timeout: float) -> Exception | None:
    """Wait for the ranks to finish, and return the error to raise if they do not."""

    def count(*suffixes: str) -> int:
        return sum(any((folder / f"{rank}.{end}").exists() for end in suffixes) for rank in range(ranks))

    def wait_for(seconds: float, *suffixes: str) -> bool:
        """Whether every rank writes one of these files in time, and before any fails or all are blocked."""
        moving = time.monotonic()
        deadline = moving + seconds
        while count(*suffixes) < ranks:
            now = time.monotonic()
            if count("result", "blocked") < ranks:
                moving = now
            died = any(code is not None for code in launcher.ask("poll"))
            if died or count("error") or now > min(deadline, moving + _DEADLOCK_SECONDS):
                return False
            time.sleep(_POLL_SECONDS)
        return True

    from labkit.measure import mismatches  # it imports torch, which the caller may not have done yet

    ready = wait_for(_START_UP_SECONDS, "ready")
    if not (ready and wait_for(timeout, "result")):
        if ready:
            wait_for(_STACK_SECONDS, "result", "stack", "blocked")
        time.sleep(_GRACE_SECONDS)
    logs = [mismatches.read_calls(folder / f"{rank}.calls") for rank in range(ranks)]
    mismatch = mismatches.first_mismatch(logs, hung=False)
    if count("result") == ranks:
        return RuntimeError(mismatch) if mismatch else None
    if failure := _failure(folder, launcher.ask("poll")):
        if mismatch:
            return RuntimeError(f"{mismatch}\n\n{failure}")
        in_a_collective = any(logs) and "distributed_c10d.py" in failure
        return RuntimeError(f"{failure}\n\n{mismatches.last_calls(logs)}" if in_a_collective else failure)
    if count("result", "blocked") == ranks:
        cause = mismatches.first_mismatch(logs, hung=True)
        cause = cause or f"The ranks wait for each other in vain. {mismatches.last_calls(logs)}"
    else:
        cause = mismatch or (
            f"The ranks did not finish in {timeout:g} s. Every rank must call the same collectives in the "
            "same order. If they are only slow, pass a longer timeout."
        )
    return TimeoutError("\n\n".join([cause, *(_whereabouts(folder, rank) for rank in range(ranks))]))


def _failure(folder: Path, exit_codes: list[int | None]) -> str:
    """The death or the exception that is the root cause, if there was one.

    A rank that dies makes its peers raise, so deaths come first. One that raises keeps its connections open.
    """
    for rank, code in enumerate(exit_codes):
        if code is not None:
            how = f"signal {-code}, {signal.strsignal(-code)}" if code < 0 else f"exit code {code}"
            hint = " The machine may have run out of memory." if code == _KILLED else ""
            log = _read(folder, rank, "log")[-_LOG_TAIL:]
            return f"Rank {rank} died ({how}).{hint}\n\n{log}".strip()
    for rank in range(len(exit_codes)):
        if report := _read(folder, rank, "error"):
            return f"Rank {rank} raised {report}"
    return ""


def _whereabouts(folder: Path, rank: int) -> str:
    if (folder / f"{rank}.result").exists():
        return f"Rank {rank} had returned."
    if stack := _read(folder, rank, "stack") or _read(folder, rank, "blocked"):
        return f"Rank {rank} was at:\n{stack.rstrip()}"
    return f"Rank {rank} did not answer."


def _read(folder: Path, rank: int, suffix: str) -> str:
    path = folder / f"{rank}.{suffix}"
    return path.read_bytes().decode(errors="replace") if path.exists() else ""


class _Launcher:
    """The caller's end of the launcher process, which ends its ranks and itself when its input closes."""

    def __init__(self) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("launcher.py")), _START_METHOD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            bufsize=0,
            env={
                **os.environ,
                "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
                **dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1"),
            },
            # Ctrl-C is for the caller alone, which then ends the ranks in good order.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        atexit.register(self.close)

    def ask(self, *request: str | int) -> list[int | None]:
        """Send a request. The reply is each rank's exit code, or None while it runs."""
        assert self.process.stdin and self.process.stdout
        with contextlib.suppress(OSError):
            self.process.stdin.write(json.dumps(request).encode() + b"\n")
        if reply := self.process.stdout.readline():
            return json.loads(reply)
        self.log.seek(0)
        log = self.log.read().decode(errors="replace")[-_LOG_TAIL:]
        raise RuntimeError(f"The process that starts the ranks has died.\n\n{log}".strip())

    def close(self) -> None:
        assert self.process.stdin and self.process.stdout
        atexit.unregister(self.close)
        self.process.stdin.close()
        try:
            self.process.wait(2)
        except subprocess.TimeoutExpired:  # still importing torch; a rank ends when its launcher does
            self.process.kill()
            self.process.wait()
        self.process.stdout.close()
        self.log.close()


_lock = threading.Lock()
_launchers: dict[int, _Launcher] = {}  # by process id, so that a forked caller does not share its parent's


def _launcher() -> _Launcher:
    known = _launchers.get(os.getpid())
    if known and known.process.poll() is None:
        return known
    if known:
        known.close()
    _launchers[os.getpid()] = _Launcher()
    return _launchers[os.getpid()]
