"""Modelled step times, which `fit` ranks by, against the logs of published runs."""

import dataclasses
import itertools
import pickle
import statistics

import pytest

import labkit
from labkit.analysis.exports.scripts import nodes
from labkit.analysis.planning.changes import outcome
from labkit.hardware import GPUS
from labkit.simulate.costs import Collective, ProcessGroup
from labkit.throughput import TIME_CAVEAT, logged_runs

RUNS = logged_runs()
PAIRS = [
    (a, b)
    for a, b in itertools.combinations(sorted(RUNS, key=lambda name: -RUNS[name].tokens_per_second), 2)
    if (RUNS[a].recipe.model, RUNS[a].recipe.gpu) == (RUNS[b].recipe.model, RUNS[b].recipe.gpu)
]
# benchmarks/throughput.py explains these, each with the faster run of the logs first.
MISSES = {
    ("llama3-8b-plain-loss", "llama3-8b-chunked-loss"),  # one recipe to labkit; the logs differ by 0.1%
    # The run with a batch of 2 comes from an earlier torchtitan than the others.
    ("llama3-8b-plain-loss", "llama3-8b-batch2"),
    ("llama3-8b-chunked-loss", "llama3-8b-batch2"),
    ("llama3-8b-no-reshard", "llama3-8b-batch2"),
}


@pytest.fixture(scope="module")
def ratios():
    return {name: run.step_seconds / outcome(run.recipe).step_seconds for name, run in RUNS.items()}


def test_the_caveat_quotes_the_range_that_the_logs_give(ratios):
    assert f"{min(ratios.values()):.1f} to {max(ratios.values()):.1f} times" in TIME_CAVEAT


def test_fit_orders_runs_as_the_logs_do_but_for_the_published_misses(ratios):
    speed = {name: round(ratios[name] * run.tokens_per_second, 3) for name, run in RUNS.items()}
    missed = {(faster, slower) for faster, slower in PAIRS if speed[faster] <= speed[slower]}
    assert len(PAIRS) == 16 and missed == MISSES


def test_the_caveat_stands_beside_every_step_time():
    recipe = labkit.Recipe("tiny", batch=8)
    table = labkit.sweep(recipe, checkpoint=["none", "full"])
    for shown in (table, table[table.best], table[["checkpoint", "step_seconds"]]):
        assert TIME_CAVEAT in repr(shown) and TIME_CAVEAT in shown._repr_html_()
    assert TIME_CAVEAT not in repr(table[["checkpoint", "peak_bytes"]])
    assert TIME_CAVEAT not in repr(labkit.sweep(recipe, gpu=["48GiB"]))
    assert pickle.loads(pickle.dumps(table)).equals(table)
    estimated = labkit.estimate(recipe)
    like_a_trace = dataclasses.replace(estimated, warnings=(), info={"recipe": recipe.to_dict()})
    for report in map(labkit.explain, (estimated, like_a_trace)):
        assert " ".join(str(report).split()).count(TIME_CAVEAT) == 1
        assert TIME_CAVEAT in report.to_dict()["warnings"]


def test_a_step_time_is_a_lower_bound_near_the_logs(ratios):
    assert min(ratios.values()) > 1
    assert statistics.median(ratios.values()) <= 1.35
    assert "at least" in str(labkit.explain(labkit.Recipe("tiny")))


def test_attention_is_timed_at_its_own_rate(monkeypatch):
    recipe = labkit.Recipe("llama3-8b", layers=1, gpus=1, strategy="ddp", seq=32768)
    card = GPUS[recipe.gpu]
    measured = labkit.estimate(recipe).info["step_seconds"]
    monkeypatch.setitem(GPUS, recipe.gpu, dataclasses.replace(card, attention_tflops=None))
    at_matmul_rate = labkit.estimate(recipe).info["step_seconds"]
    teraflops = 7 * recipe.seq**2 * recipe.spec.hidden / 1e12  # seven products, each halved by causality
    assert measured - at_matmul_rate == pytest.approx(
        teraflops / card.attention_tflops - teraflops / card.tflops
    )


def test_a_gb200_host_has_four_gpus_and_its_rack_shares_the_fast_link():
    assert nodes(labkit.Recipe("tiny", gpu="gb200", gpus=16)) == 4
    card = GPUS["gb200"]
    seconds, _ = Collective("all-gather", 10**10, ProcessGroup(64)).cost(card)
    assert seconds < 1.1 * 10 / card.link_gbs


def test_a_class_that_is_not_followed_is_ranked_but_has_no_time():
    sizes = dict(hidden_size=1024, intermediate_size=4096, num_hidden_layers=4, vocab_size=1000)
    recipe = labkit.Recipe(dict(model_type="gemma3_text", **sizes), seq=8192)
    report = labkit.explain(recipe).to_dict()
    assert report.get("step_seconds") is None and TIME_CAVEAT not in report["warnings"]
    assert all(change["time_ratio"] is None for change in report["changes"])

    plain = outcome(recipe).step_seconds
    assert plain > 6 * report["parameters"] * recipe.seq / (GPUS[recipe.gpu].tflops * 1e12)
    assert outcome(recipe.replace(checkpoint="full")).step_seconds > 1.15 * plain
    table = labkit.sweep(recipe, batch=[1, 8])  # the larger batch spreads the optimizer's time
    assert table.step_seconds.isna().all() and table.best.all()
