"""Making this process the one that a `Launch` would have started.

A `python` in a command means labkit's own. `--gpus` overrides a launcher's number of ranks, and is the number
of GPUs that it finds when it counts them. No other host is contacted. Without `--gpus`, a script that calls
`torch.multiprocessing.spawn` starts again with `nprocs` GPUs.
"""

import os
import sys
from contextlib import chdir
from dataclasses import replace

from labkit.common import fields
from labkit.common.patching import Patches
from labkit.measure.callers import role
from labkit.recipe import MAX_GPUS
from labkit.tracing.scripts.job import ScriptJob
from labkit.tracing.scripts.launching.commands import read_command
from labkit.tracing.scripts.launching.launch import LOCAL_RANK, Launch


def follow(launch: Launch, job: ScriptJob, patches: Patches) -> ScriptJob:
    """The job that takes the place of `job`. The folder is changed until `patches` end."""
    patches.enter_context(chdir(launch.folder))
    environment = dict(launch.environment)
    command = launch.command
    if launch.ranks is not None:
        gpus = job.gpus or fields.whole("the launcher's number of ranks", launch.ranks, 1, MAX_GPUS)
        in_host = launch.ranks_in_host if gpus == launch.ranks else None
        job = replace(job, gpus=gpus, is_launched=True, ranks_in_host=in_host)
        command = [word.replace(LOCAL_RANK, str(job.rank % job.local_ranks)) for word in command]
    program, variables = read_command(command, environment)
    return job.running(program, environment | variables)


def forget_user_modules(kept: set[str]) -> None:
    """The next program has to import them for itself, since they may read its variables as they load."""
    for name in sys.modules.keys() - kept:
        file = vars(sys.modules[name]).get("__file__") if type(sys.modules[name]) is type(sys) else None
        if file and role(file) == "user" and not name.startswith("labkit") and _is_in_project(file):
            del sys.modules[name]


def _is_in_project(file: str) -> bool:
    return file.endswith(".py") and os.path.abspath(file).startswith(os.path.join(os.getcwd(), ""))
