"""A report as one offline page, in which page.js explores the timelines. It needs no Altair.

The page stays under 10 MB: a run too long for that keeps only the highest and lowest instant of each stretch,
and says so.
"""

import json
from pathlib import Path

import numpy as np

from labkit.analysis.report import explorer
from labkit.analysis.report.base import BaseReport
from labkit.analysis.report.explorer.summary import differences, summarize
from labkit.common import web
from labkit.common.thinning import thin
from labkit.timeline import Timeline

MAX_BYTES = 9_000_000  # of a page's timelines, so that it stays under 10 MB
MAX_INSTANTS = 1_200_000  # each takes 8 bytes of the browser's memory for each category
MAX_HOLDERS = 10_000
MAX_FAILURES = 1000
_COARSER = 8  # how many times fewer bins each new attempt to fit has
_START = b'<!doctype html><html lang="en" data-labkit-report>'


def is_our_page(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(_START)) == _START
    except OSError:
        return False


def page(report: BaseReport) -> str:
    contents = report.contents()
    timelines = contents.timelines
    return web.render(
        "analysis/report/page.html",
        title="Where the memory went",
        head=f"<style>{web.source(explorer.STYLE, 'analysis/report/page.css')}</style>",
        parts=contents.html_parts(),
        runs={name: _packed(timeline, MAX_BYTES // len(timelines)) for name, timeline in timelines.items()},
        script=web.source(*explorer.SCRIPTS, "analysis/report/chart.js", "analysis/report/page.js"),
    )


def _packed(timeline: Timeline, room: int) -> str:
    """A timeline in at most `room` characters. One that is too long keeps fewer instants."""
    bins = min(MAX_INSTANTS // 2, timeline.ticks)
    while True:
        packed = web.packed(json.dumps(_content(timeline, bins), separators=(",", ":")))
        bins //= _COARSER
        if len(packed) <= room or not bins:
            return packed


def _content(timeline: Timeline, bins: int) -> dict[str, object]:
    """The summary at each bin's highest and lowest tick and at the failures, and what else the page shows."""
    failures = timeline.failures[-MAX_FAILURES:]
    failed = np.array([failure.tick for failure in failures], int).clip(timeline.start, timeline.ticks - 1)
    ticks = np.union1d(thin(timeline.total, timeline.start, timeline.ticks, bins), failed)
    requests = zip(np.searchsorted(ticks, failed).tolist(), failures, strict=True)
    thinned = len(ticks) < timeline.ticks - timeline.start
    return summarize(timeline, ticks, MAX_HOLDERS, merge=thinned) | {
        "reserved": None if timeline.reserved is None else differences(timeline.reserved[ticks]),
        "failures": [(instant, int(failure.nbytes)) for instant, failure in requests],
        "peak": int(np.searchsorted(ticks, timeline.peak_tick)),
        "history": timeline.has_history,
        "thinned": thinned,
        "origin": timeline.origin,
        "capacity": _capacity(timeline),
    }


def _capacity(timeline: Timeline) -> int | None:
    """What the card had for the allocator, if the run did not fit in that."""
    if timeline.info.get("fits") is False:
        return timeline.info.get("usable_bytes")
    if timeline.failures and timeline.reserved is not None and timeline.origin == "measured":
        failure = timeline.failures[-1]
        if failure.device_free is not None:
            return int(timeline.reserved[min(failure.tick, timeline.ticks - 1)]) + int(failure.device_free)
    return None
