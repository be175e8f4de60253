"""Keeping training out of the processes that a traced program starts.

Each Python among them loads `startup/sitecustomize.py`, which ends it before it trains and reports its
command here.
"""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from labkit.common.patching import Patches
from labkit.measure.callers import current_line
from labkit.tracing.notes import StopTrace
from labkit.tracing.patching import Function
from labkit.tracing.scripts.launching.commands import LAUNCHER_MODULES, LAUNCHERS, why_unwatched
from labkit.tracing.scripts.launching.launch import Launch

STARTUP = str(Path(__file__).with_name("startup"))
_VARIABLE = "LABKIT_TRACED_PARENT"


def watch_children(patches: Patches) -> None:
    """Raise `Launch` in the main thread as soon as a process that this one started is about to train."""
    folder = patches.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    report = Path(folder, "command")
    process = os.getpid()
    commands = [f"{name} launch" if name == "accelerate" else name for name in LAUNCHERS]
    settings = {
        "process": process,
        "report": str(report),
        "launchers": rf"\S+( -\w+)* (\S*/)?({'|'.join(map(re.escape, [*commands, *LAUNCHER_MODULES]))}) ",
    }

    def watched(environment: Mapping[str, str]) -> dict[str, str]:
        folders = [STARTUP, *environment.get("PYTHONPATH", "").split(os.pathsep)]
        path = os.pathsep.join(filter(None, dict.fromkeys(folders)))
        return {"PYTHONPATH": path, _VARIABLE: json.dumps(settings)}

    def check(command: object) -> None:
        text = " ".join(map(str, command)) if isinstance(command, list | tuple) else str(command)
        if reason := why_unwatched(text, current_line()):
            raise StopTrace(reason)

    def start(original: Function, child: object, args: object, *rest: object, **kwargs: Any) -> None:
        check(args)
        environment = os.environ if kwargs.get("env") is None else kwargs["env"]
        original(child, args, *rest, **kwargs | {"env": {**environment, **watched(environment)}})

    def run_in_shell(original: Function, command: str) -> object:
        check(command)
        with Patches() as during:
            during.environment(**watched(os.environ))  # since the script may have replaced the path
            return original(command)

    def replace_process(original: Function, path: str, words: Sequence[str], *environment: dict) -> None:
        if os.getpid() == process and os.path.exists(path):  # os.execvp tries each folder of PATH
            raise Launch(
                [os.fspath(path), *map(os.fspath, words[1:])], environment[0] if environment else None
            )
        original(path, words, *environment)

    def follow(*_: object) -> None:
        if report.exists():
            child = json.loads(report.read_text())
            report.unlink()
            raise _stop_for(child["command"], child["environment"], child["folder"])

    patches.environment(**watched(os.environ))
    patches.wrap(subprocess.Popen, "__init__", start)
    patches.wrap(os, "system", run_in_shell)
    patches.set(sys.modules[os.name], "system", os.system, rebind=False)  # where pickle looks for it
    patches.wrap(os, "execv", replace_process)
    patches.wrap(os, "execve", replace_process)
    if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
        patches.callback(signal.signal, signal.SIGURG, signal.signal(signal.SIGURG, follow))


def _stop_for(command: list[str], environment: dict[str, str], folder: str) -> StopTrace:
    if "--multiprocessing-fork" in command or any("multiprocessing.forkserver" in word for word in command):
        return StopTrace(
            "A worker of multiprocessing was about to use a model, outside the fake GPU. Start the ranks "
            "with torch.multiprocessing.spawn or torchrun, which a trace follows."
        )
    ranks = environment.get("WORLD_SIZE", "")
    return Launch(command, environment, int(ranks) if ranks.isdecimal() else None, folder=folder)
