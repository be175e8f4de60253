"""`labkit trace train.py -- ARGUMENTS`, and `labkit trace -- COMMAND`."""

import argparse
import dataclasses
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import cast

from labkit.cli.reports import add_timeline_arguments, exit_code, save_and_report
from labkit.common import fields
from labkit.common.files import check_outputs
from labkit.errors import InputError
from labkit.hardware import GPUS, read_gpu
from labkit.recipe import MAX_GPUS
from labkit.tracing.scripts.job import TIME_LIMIT, Program, ScriptJob, ScriptResult, Steps
from labkit.tracing.scripts.largest import find_largest, with_largest
from labkit.tracing.scripts.launching.commands import LAUNCHERS, read_command
from labkit.tracing.scripts.process import trace_script
from labkit.tracing.scripts.retracing import trace_rank, worst_rank
from labkit.verdict import read_margin

NOTHING_ON_GPU = (
    'Nothing was put on the GPU. Move the model there, with .cuda() or .to("cuda"). If the script forks its '
    "ranks, start them with torch.multiprocessing.spawn or torchrun."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "labkit trace (SCRIPT | -m MODULE) [OPTIONS] [-- ITS OWN ARGUMENTS]\n"
        "       labkit trace [OPTIONS] -- (torchrun | accelerate launch | deepspeed | python | ./run.sh) ..."
    )
    parser.epilog = (
        "Whatever the script writes, renames or deletes goes to a scratch folder, and your files stay as "
        "they are. It is no sandbox: the code runs with your permissions, and can use the network."
    )
    parser.add_argument("script", nargs="?", metavar="SCRIPT", help="an ordinary PyTorch script for CUDA")
    parser.add_argument("-m", dest="module", metavar="MODULE", help="run a module, as python -m does")
    parser.add_argument(
        "--gpu",
        default="h100-80gb",
        metavar="CARD",
        help=f"{', '.join(GPUS)}, or a size such as 48GiB (default h100-80gb)",
    )
    parser.add_argument("--gpus", metavar="N", help="the number of ranks. Default: the launcher's, or 1")
    parser.add_argument("--rank", default="0", metavar="R", help="the rank to be (default 0), or worst")
    parser.add_argument(
        "--steps",
        default="auto",
        metavar="N",
        help="optimizer steps to trace, or all. The default, auto, skips what repeats and runs on",
    )
    parser.add_argument(
        "--time-limit",
        default=str(TIME_LIMIT),
        metavar="SECONDS",
        help=f"how long --steps auto looks ahead (default {TIME_LIMIT:.0f})",
    )
    parser.add_argument(
        "--largest", metavar="LOW:HIGH", help="find the largest whole number that fits in place of {}"
    )
    parser.add_argument("--allocator", default="", metavar="CONF", help="default: PYTORCH_CUDA_ALLOC_CONF")
    parser.add_argument(
        "--without",
        action="append",
        default=[],
        metavar="PACKAGE",
        help="a package of kernels, such as flash_attn, that the GPU's machine does not have",
    )
    add_timeline_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    job = _job(arguments)
    margin = read_margin(arguments.margin)
    values = None if arguments.largest is None else _values(arguments.largest, job)
    named = [part.partition("=")[2] or part for part in arguments.rest]  # the script's own inputs
    check_outputs([job.script, *named], save=arguments.save, html=arguments.html)
    trace = worst_rank if fields.word(arguments.rank) == "worst" else trace_rank
    largest = None
    scratch_notes: list[str] = []

    def trace_once(job: ScriptJob, quiet: bool) -> ScriptResult:
        result = trace_script(job, quiet=quiet)
        scratch_notes.extend(result.scratch_notes)  # since the report may be of a later, quiet trace
        return result

    with _output_to_standard_error() if arguments.json else nullcontext():
        if values is None:
            result = trace(job, trace_once)
        else:
            largest = find_largest(values, lambda value: trace(_filled(job, value), trace_once, True), margin)
            result = largest.result
    print(result.traceback, end="", file=sys.stderr)
    if not len(result.timeline):
        raise InputError(result.error or result.stopped or NOTHING_ON_GPU)
    timeline = result.timeline if largest is None else with_largest(largest, arguments.margin)
    warnings = tuple(dict.fromkeys([*timeline.warnings, *scratch_notes]))
    verdict = save_and_report(dataclasses.replace(timeline, warnings=warnings), arguments)
    wants_verdict = arguments.check or largest
    if result.error and not (wants_verdict and verdict.fits is False):
        raise InputError(result.error)
    if wants_verdict and verdict.fits is None:
        raise InputError(f"{'--largest' if largest else '--check'} has no answer. {verdict.sentence}")
    return exit_code(verdict, arguments)


def _program(arguments: argparse.Namespace) -> tuple[Program, dict[str, str]]:
    """What to run, and the variables to set for it."""
    if arguments.script and arguments.module:
        raise InputError("Name one script, or one module after -m. Its own arguments go after --.")
    if arguments.module:
        return Program(arguments.module, tuple(arguments.rest), "module"), {}
    if not arguments.script:
        return read_command(arguments.rest, os.environ)
    script = os.path.expanduser(arguments.script)
    if os.path.basename(script) in LAUNCHERS:
        return read_command([script, *arguments.rest], os.environ)
    if not os.path.exists(script):
        raise InputError(
            f"There is no file {script}. To trace a preset or a config, use `labkit estimate --trace`."
        )
    if script.lower().endswith(".sh"):
        return read_command(["bash", script, *arguments.rest], os.environ)
    if script.lower().endswith((".ipynb", ".json", ".toml")):
        raise InputError(f"{script} is no Python script. In a notebook, use `with labkit.fake_cuda():`.")
    return Program(script, tuple(arguments.rest), "file"), {}


def _job(arguments: argparse.Namespace) -> ScriptJob:
    program, environment = _program(arguments)
    steps = fields.choice_or_whole("steps", arguments.steps, choices=("auto", "all"), most=10**9)
    gpus = None if arguments.gpus is None else fields.whole("gpus", arguments.gpus, 1, MAX_GPUS)
    is_worst = fields.word(arguments.rank) == "worst"
    return ScriptJob(
        *program,
        environment=environment,
        steps=cast(Steps, steps),
        gpu=read_gpu("gpu", arguments.gpu),
        gpus=gpus,
        rank=0 if is_worst else fields.whole("rank", arguments.rank, 0, (gpus or MAX_GPUS) - 1),
        allocator=arguments.allocator,
        without=tuple(fields.word(name).replace("-", "_") for name in arguments.without),
        time_limit=fields.real("time-limit", arguments.time_limit, 0, 10**6),
    )


def _values(text: str, job: ScriptJob) -> range:
    low, colon, high = text.partition(":")
    if not colon:
        raise fields.refuse("largest", text, "must be a range of whole numbers, such as 1:512.")
    if not any("{}" in argument for argument in job.arguments):
        raise InputError("--largest needs {} among the script's own arguments, as in -- --batch-size {}.")
    first = fields.whole("largest", low, 0, 10**9)
    return range(first, fields.whole("largest", high, first, 10**9) + 1)


def _filled(job: ScriptJob, value: int) -> ScriptJob:
    print(f"Tracing with {value}", file=sys.stderr)
    return dataclasses.replace(job, arguments=tuple(each.replace("{}", str(value)) for each in job.arguments))


@contextmanager
def _output_to_standard_error() -> Iterator[None]:
    """By descriptor, so that it holds for compiled code and child processes too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)
