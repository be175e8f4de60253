"""Reading a command line as a shell and Python would."""

import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from labkit.errors import InputError
from labkit.tracing.scripts.job import Program

# The launchers' commands, and the modules whose `main` they call.
LAUNCHERS = {
    "torchrun": "torch.distributed.run",
    "accelerate": "accelerate.commands.accelerate_cli",
    "accelerate-launch": "accelerate.commands.launch",
    "deepspeed": "deepspeed.launcher.runner",
    "ds": "deepspeed.launcher.runner",
}
LAUNCHER_MODULES = (*LAUNCHERS.values(), "torch.distributed.launch")
# What these start is out of a trace's reach.
_REMOTE = re.compile(r"(?<![\w.-])(srun|sbatch|mpirun|mpiexec|ssh|pdsh|docker|kubectl)(?![\w./-])")
# Other Pythons are watched through PYTHONPATH, which these ignore or replace. A short `-c` is let through.
_UNWATCHED = re.compile(
    r"python[\d.]*( -\w+)* -[a-zA-Z]*[IES][a-zA-Z]*(?=\s)(?!( -\w+)* -c)"
    r"|PYTHONPATH=(?!(\S|\$\(.*\))*PYTHONPATH)\S*|unset PYTHONPATH|\benv -i\b"
)
_PYTHON = re.compile(r"python[\d.]*(\.exe)?")
_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_PYTHON_OPTIONS_WITH_VALUES = ("-W", "-X")
_HEAD_BYTES = 2**16


def read_command(words: Sequence[str], environment: Mapping[str, str]) -> tuple[Program, dict[str, str]]:
    """The program that a command runs, and the variables that it sets first, as in `NGPU=8 ./run.sh`."""
    words = list(words)
    variables = {}
    while words and (words[0] == "env" or _ASSIGNMENT.match(words[0])):
        name, equals, value = words.pop(0).partition("=")
        if equals:
            variables[name] = value
    if not words:
        raise InputError("Name a script, a module after -m, or a whole command after --.")
    command, *arguments = words
    name = os.path.basename(command)
    if _PYTHON.fullmatch(name) or command == sys.executable:
        return _read_python(arguments), variables
    if name in LAUNCHERS:
        return _launcher(name, arguments), variables
    _refuse_remote(name, "The command")
    folders = [(dict(environment) | variables).get("PATH", os.defpath), os.path.dirname(sys.executable)]
    path = shutil.which(command, path=os.pathsep.join(folders)) or command
    if not os.path.isfile(path):
        raise InputError(f"There is no command or file {command}.")
    if path.endswith(".py") or re.match("#!.*python", _text_of(path)):
        return Program(path, tuple(arguments), "file"), variables
    for script in [path, *arguments[:1]]:  # as in `bash run.sh`
        text = re.sub(r"(?m)(^|\s)#.*", "", _text_of(script))
        _refuse_remote(text, script)
        if reason := why_unwatched(text, script):
            raise InputError(reason)
    if not os.access(path, os.X_OK):
        raise InputError(f"{command} cannot be run. If it is a shell script, put bash before it.")
    return Program(os.path.abspath(path), tuple(arguments), "executable"), variables


def why_unwatched(text: str, where: str) -> str:
    """Why a shell's commands could start real training unseen, or an empty string."""
    if not (found := _UNWATCHED.search(text)):
        return ""
    return (
        f"{where} has `{found[0]}`, which would hide a Python from the trace, so that it really trained. "
        "Keep $PYTHONPATH in the new path and drop -I, -E and -S, or trace that Python's own command."
    )


def _read_python(words: list[str]) -> Program:
    while words and words[0].startswith("-"):
        option = words.pop(0)
        if module := re.fullmatch(r"-[a-bd-lA-V]*m(.*)", option):
            names = [module[1], *words] if module[1] else words
            if names:
                return Program(names[0], tuple(names[1:]), "module")
        elif option in ("-c", "-"):
            raise InputError(f"python {option} cannot be traced. Put the code in a file.")
        elif option in _PYTHON_OPTIONS_WITH_VALUES:
            words = words[1:]
    if not words:
        raise InputError("The command names no script for Python to run.")
    if not os.path.exists(words[0]):
        raise InputError(f"There is no file {words[0]}.")
    if (name := os.path.basename(words[0])) in LAUNCHERS:
        return _launcher(name, words[1:])
    return Program(words[0], tuple(words[1:]), "file")


def _launcher(name: str, arguments: Sequence[str]) -> Program:
    module = LAUNCHERS[name]
    package = module.partition(".")[0]
    if not find_spec(package):
        raise InputError(f"{package} is not installed beside labkit. Install it: pip install {package}.")
    return Program(module, tuple(arguments), "module")


def _text_of(path: str) -> str:
    """The start of a script. It is empty for a compiled program, or for what is no file."""
    if not os.path.isfile(path):
        return ""
    with Path(path).open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return "" if b"\0" in head else head.decode(errors="replace")


def _refuse_remote(text: str, where: str) -> None:
    if found := _REMOTE.search(text):
        raise InputError(
            f"{where} uses {found[1]}, which would start real training where a trace cannot follow. Trace "
            "the command that it runs on each host, and give the number of ranks with --gpus."
        )
