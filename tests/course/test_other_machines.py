"""Ranks when torch was built for an accelerator. Only torch's answer is patched."""

import contextlib
import sys

import pytest
import torch
from other_machines import BUILT_FOR

import labkit
from labkit.cli import doctor, main
from labkit.measure import ranks

pytestmark = pytest.mark.slow
MAC = ("mps", "spawn")
FORKED = [("mps", "fork"), ("cuda", "fork")] if sys.platform == "linux" else []


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    """`with machine(accelerator, start_method)` sends ranks to a launcher of that kind, which is kept."""
    launchers = {}

    @contextlib.contextmanager
    def use(accelerator, start_method):
        folder = tmp_path_factory.mktemp(accelerator)
        (folder / "sitecustomize.py").write_text(BUILT_FOR.format(accelerator))
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            patch.setattr(ranks, "_START_METHOD", start_method)
            patch.setattr(ranks, "_launchers", launchers.setdefault((accelerator, start_method), {}))
            for name in ("_get_accelerator", "_accelerator_getAccelerator"):
                patch.setattr(torch._C, name, lambda *check: torch.device(accelerator))
            yield

    yield use
    for kept in launchers.values():
        for launcher in kept.values():
            launcher.close()


@pytest.mark.parametrize("kind", [MAC, *FORKED], ids="-".join)
def test_ranks_train_on_the_cpu_with_no_mesh_even_if_the_accelerator_is_there(machine, kind):
    def work():
        built_for = torch.built_for().type
        getattr(torch, built_for).is_available = lambda: True
        return built_for, doctor._train_on_the_default_mesh()

    with machine(*kind):
        assert labkit.run_ranks(work) == [(kind[0], "cpu")] * 2


@pytest.mark.parametrize("kind", FORKED, ids="-".join)
def test_doctor_passes_there_and_would_notice_ranks_that_took_the_accelerator(
    machine, kind, monkeypatch, capsys
):
    def unprotected(function):
        def work():
            torch._C._get_accelerator = torch.built_for
            return function()

        return ranks.run_ranks(work)

    monkeypatch.setattr(doctor, "CHECKS", {name: doctor.CHECKS[name] for name in ("trace", "ranks")})
    with machine(*kind):
        assert main(["doctor"]) == 0, capsys.readouterr().out
        monkeypatch.setattr(labkit, "run_ranks", unprotected)
        assert main(["doctor"]) == 1
    assert "FAILED  ranks" in (out := capsys.readouterr().out) and "firewall" not in out
