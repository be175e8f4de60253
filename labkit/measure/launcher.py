"""The launcher process of `run_ranks`, which starts and stops ranks on request, and what each rank does.

Requests and replies are lines of JSON on standard input and output. The launcher imports torch but never
computes with it, which keeps it safe to fork.
"""

import contextlib
import datetime
import faulthandler
import gc
import importlib
import io
import json
import linecache
import logging
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterable
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import FrameType
from typing import Any, cast

from labkit.common.collector import collector_paused

# The launcher imports these once. Otherwise every rank would spend seconds on them, in every call.
PRELOAD = (
    "cloudpickle",
    "torch._dynamo",
    "labkit.measure.run",
    "labkit.measure.exchanges",
    "labkit.measure.mismatches",
    "labkit.measure.routing",
    "labkit.exercises",
)
IDLE_SECONDS = 1.5  # a rank that waits for others, and computes nothing for this long, counts as blocked
LOOPBACK = {"linux": "lo", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo0")


def serve(start_method: str) -> None:
    """Answer each "start", "poll" or "stop" with the ranks' exit codes, until standard input closes."""
    replies = os.dup(1)
    os.dup2(2, 1)  # nothing that a library prints can be taken for a reply
    if start_method == "fork":
        _preload(PRELOAD)
    processes: list[BaseProcess] = []

    def stop() -> None:
        for process in processes:
            _kill_descendants(cast(int, process.pid))
            process.kill()
        while processes:
            processes.pop().join()

    try:
        for line in sys.stdin:
            request, *details = json.loads(line)
            if request == "start":
                folder, ranks = details
                if start_method == "fork":
                    _preload_models(Path(folder))
                context: Any = multiprocessing.get_context(start_method)
                for rank in range(ranks):
                    process = context.Process(target=be_rank, args=(Path(folder), rank, ranks))
                    process.start()
                    processes.append(process)
            elif request == "stop":
                stop()
            os.write(replies, json.dumps([process.exitcode for process in processes]).encode() + b"\n")
    finally:
        stop()
    os._exit(0)  # unloading torch would keep the caller waiting


def _preload(modules: Iterable[str]) -> None:
    with collector_paused():
        for module in modules:
            with contextlib.suppress(ImportError):  # a rank that needs it will say so
                importlib.import_module(module)
        gc.freeze()  # so that a rank's collections do not copy every page that it shares


def _preload_models(folder: Path) -> None:
    """If the call uses transformers, import the models that the caller has, under its present settings."""
    import torch

    # Where there is a GPU, that import can start CUDA, which does not survive a fork.
    if b"transformers" in (folder / "call").read_bytes() and not torch.cuda.device_count():
        job = pickle.loads((folder / "job").read_bytes())
        os.environ.update({name: value for name, value in job["env"].items() if "NUM_THREADS" not in name})
        _preload(name for name in job["modules"] if name.startswith("transformers.") and ".modeling_" in name)


def _kill_descendants(pid: int) -> None:
    """End every process that a rank has started."""
    with contextlib.suppress(ImportError):
        import psutil

        with contextlib.suppress(psutil.Error):
            for child in psutil.Process(pid).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    child.kill()
    if sys.platform != "win32":  # its process group also holds those whose parent has already gone
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)


def be_rank(folder: Path, rank: int, ranks: int) -> None:
    """Run the job and report. Then wait to be ended, so that no peer is left with a broken connection."""
    launcher = multiprocessing.parent_process()
    assert launcher is not None
    if sys.platform != "win32":
        os.setpgid(0, 0)
    main_thread = threading.get_ident()
    files = folder / str(rank)

    def report(suffix: str, text: str = "") -> None:
        draft = files.with_suffix(f"{suffix}-draft")
        draft.write_bytes(text.encode(errors="replace"))
        draft.replace(files.with_suffix(suffix))

    def report_stack(suffix: str = ".stack") -> None:
        stack = traceback.extract_stack(sys._current_frames()[main_thread])
        ours = max(index for index, frame in enumerate(stack) if frame.filename == __file__)
        report(suffix, "".join(traceback.format_list(stack[ours + 1 :])))

    def report_while_blocked() -> None:
        while True:
            before = time.process_time()
            time.sleep(IDLE_SECONDS)
            idle = time.process_time() - before < 0.01 * IDLE_SECONDS
            if idle and _waits_for_other_ranks(sys._current_frames()[main_thread]):
                report_stack(".blocked")
            else:
                files.with_suffix(".blocked").unlink(missing_ok=True)

    def end_with_launcher() -> None:
        launcher.join()
        _kill_descendants(os.getpid())
        os._exit(1)

    threading.Thread(target=end_with_launcher, daemon=True).start()
    try:
        job = _imitate_caller(files, rank, ranks)
        import cloudpickle
        import torch

        from labkit.measure.mismatches import log_calls
        from labkit.torch_internals import default_to_cpu

        default_to_cpu()
        _start_process_group(job["store"], rank, ranks)
        function, args = torch.load(folder / "call", weights_only=False)
        torch.manual_seed(0)
        logging_calls = log_calls(files.with_suffix(".calls"))  # noqa: F841 (it logs while it is kept)
        report(".ready")
        threading.Thread(target=report_while_blocked, daemon=True).start()
        threading.Timer(min(job["timeout"], threading.TIMEOUT_MAX), report_stack).start()
        result = function(*args)
        try:
            torch.save(result, files.with_suffix(".draft"), pickle_module=cloudpickle)
        except Exception as error:
            raise TypeError(f"its result cannot be sent back ({error}). Return plain tensors.") from None
        files.with_suffix(".draft").replace(files.with_suffix(".result"))
    except BaseException as error:
        below = error.__traceback__ and error.__traceback__.tb_next
        details = "".join(traceback.format_exception(type(error), error, below))
        headline = str(error).strip().partition("\n")[0]
        report(".error", f"{type(error).__name__}: {headline}\n\n{details.rstrip()}")
    launcher.join()


def _waits_for_other_ranks(frame: FrameType) -> bool:
    """Whether an idle rank is in torch or on a line that calls `wait`, rather than asleep or at a disk."""
    module = frame.f_globals.get("__name__", "")
    in_torch = module.startswith("torch.") and not module.endswith(("serialization", "filesystem"))
    return in_torch or ".wait()" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)


def _imitate_caller(files: Path, rank: int, ranks: int) -> dict[str, Any]:
    """Take on the caller's folder, path and environment, and send output to files. Returns the job."""
    # What C++ writes, gloo's greetings included, is shown only if the rank dies.
    log = os.open(files.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable(log, all_threads=False)
    for name in ("stdout", "stderr"):
        unbuffered = files.with_suffix(f".{name}").open("wb", buffering=0)  # a rank ends by being killed
        setattr(sys, name, io.TextIOWrapper(unbuffered, "utf-8", "replace", newline="", write_through=True))
    warnings.showwarning = lambda *args, **kwargs: None
    logging.disable(logging.WARNING)

    job = pickle.loads(files.with_name("job").read_bytes())
    os.chdir(job["cwd"])
    sys.path[:] = job["path"]
    importlib.invalidate_caches()
    linecache.cache.update(job["cells"])
    os.environ.clear()
    os.environ.update(job["env"], RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
    os.environ.update(LOCAL_WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME=LOOPBACK, OMP_NUM_THREADS="1")
    return job


def _start_process_group(store_file: str, rank: int, ranks: int) -> None:
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    # A file needs no port, so any number of kernels can do this at once. The time limit is the caller's.
    store = dist.FileStore(store_file, ranks)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=ranks, timeout=datetime.timedelta(days=7)
    )


if __name__ == "__main__":
    serve(sys.argv[1])
