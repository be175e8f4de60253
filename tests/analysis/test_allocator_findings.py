"""Each remedy of the three allocator findings is applied to its case, and must do what it promises."""

from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch

import labkit
from labkit.analysis.findings.rules import findings
from labkit.analysis.planning.fitter import Fitter
from labkit.units import MiB, format_bytes

EXPANDABLE = "expandable_segments:True"


@pytest.fixture(autouse=True)
def unguarded(monkeypatch):
    """These programs touch no file, and guarding against that would take most of their time."""
    monkeypatch.setattr("labkit.tracing.gpu.protect", lambda *_: None)


def empty(mib):
    return torch.empty(mib * MiB, dtype=torch.uint8, device="cuda")


def run(program, gpu="1GiB", allocator=""):
    with suppress(torch.OutOfMemoryError), labkit.fake_cuda(gpu, allocator=allocator) as session:
        program()
    return session.timeline, {finding.kind: finding for finding in findings(session.timeline)}


def test_a_failure_from_fragmentation_goes_away_with_expandable_segments():
    def program():
        kept = []
        for mib in (280, 300):
            scratch = empty(mib)
            del scratch
            kept.append(empty(mib - 200 if not kept else 220))  # which keeps that segment from the driver
        kept.append(empty(500))

    before, found = run(program)
    assert before.failures and "fragmentation" in found["out_of_memory"].remedy
    assert EXPANDABLE in found["out_of_memory"].remedy
    assert not run(program, allocator=EXPANDABLE)[0].failures


def test_when_the_tensors_do_not_fit_only_shrinking_them_is_offered_and_helps():
    _, found = run(lambda: [empty(600), empty(600)])
    assert "shrink" in found["out_of_memory"].remedy and EXPANDABLE not in found["out_of_memory"].remedy
    assert run(lambda: [empty(600), empty(600)], allocator=EXPANDABLE)[0].failures
    assert not run(lambda: [empty(600), empty(300)])[0].failures


def test_a_failure_under_a_cap_blames_the_cap():
    _, found = run(lambda: empty(600), allocator="per_process_memory_fraction:0.5")
    assert "cap" in found["out_of_memory"].remedy and not run(lambda: empty(600))[0].failures


def test_expandable_segments_save_what_the_finding_promises():
    def program():
        for mib in range(40, 200, 20):
            empty(mib)

    (before, found), (after, left) = run(program), run(program, allocator=EXPANDABLE)
    saved = before.peak_reserved_bytes - after.peak_reserved_bytes
    assert saved > 500 * MiB and f"saved {format_bytes(saved)}" in found["reserved_over_allocated"].remedy
    assert "reserved_over_allocated" not in left


def test_on_windows_expandable_segments_are_offered_only_for_linux(monkeypatch):
    monkeypatch.setattr("labkit.analysis.findings.allocator.sys", SimpleNamespace(platform="win32"))
    _, found = run(lambda: [empty(mib).shape for mib in range(40, 200, 20)])
    assert f"{EXPANDABLE} on Linux (Windows ignores it)" in found["reserved_over_allocated"].remedy


@pytest.mark.parametrize(
    ("platform", "gpus", "is_added"), [("linux", 1, 1), ("win32", 1, 0), ("win32", 2, 1)]
)
def test_fit_adds_no_expandable_segments_to_a_run_on_windows(monkeypatch, platform, gpus, is_added):
    monkeypatch.setattr("labkit.analysis.planning.fitter.sys", SimpleNamespace(platform=platform))
    recipe = labkit.Recipe("tiny", layers=1, gpus=gpus)
    fitter = SimpleNamespace(search=SimpleNamespace(keep=()))
    changed, _ = Fitter.with_expandable_segments(fitter, recipe, labkit.estimate(recipe))
    assert (EXPANDABLE in changed.allocator) == is_added


@pytest.mark.parametrize("allocator", ["", EXPANDABLE])
def test_fewer_streams_reserve_less(allocator):
    def program(streams):
        for stream in [torch.cuda.Stream() for _ in range(streams)] * (4 // streams):
            with torch.cuda.stream(stream):
                empty(100)

    (before, found), (after, _) = (run(lambda n=n: program(n), allocator=allocator) for n in (4, 1))
    assert "fewer streams" in found["reserved_over_allocated"].remedy
    assert before.peak_reserved_bytes - after.peak_reserved_bytes == found["reserved_over_allocated"].bytes


def test_a_wait_in_place_of_record_stream_frees_what_was_waiting():
    def program(waits):
        side = torch.cuda.Stream()
        for _ in range(8):
            tensor = empty(64)
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                tensor.add_(1)
            torch.cuda.current_stream().wait_stream(side) if waits else tensor.record_stream(side)
            del tensor

    (before, found), (after, left) = (run(lambda waits=waits: program(waits)) for waits in (False, True))
    assert before.peak_bytes - after.peak_bytes == found["waiting_frees"].bytes == 7 * 64 * MiB
    assert not left
