"""A profile as one HTML page, with no scripts and nothing to fetch."""

from __future__ import annotations

import html
import zlib
from collections.abc import Iterable, Iterator, Sequence

from onnxjit.api.explain import summary
from onnxjit.api.trace import TimedTask
from onnxjit.errors import printable
from onnxjit.tools.profile import Profile

_LEFT, _WIDTH, _LANE, _ARENA = 130, 1000, 34, 220

_STYLE = """
body { font: 14px/1.4 system-ui, sans-serif; color: #1c1c1c; background: white;
       max-width: 1160px; margin: 2em auto; padding: 0 1em; }
h1 { font-size: 1.3em; overflow-wrap: anywhere; } h2 { font-size: 1.1em; margin: 1.6em 0 .3em; }
svg { width: 100%; font-size: 12px; } rect:hover { stroke: black; }
table { border-collapse: collapse; width: 100%; } tr:target { background: #fff3c4; }
td, th { text-align: left; padding: 2px 8px; border-bottom: 1px solid #e4e4e4; }
td:last-child { overflow-wrap: anywhere; } .n { text-align: right; }
i { display: inline-block; width: .8em; height: .8em; margin-right: .4em; }
"""


def _text(value: object) -> str:
    return html.escape(printable(str(value)))


def _color(engine: str) -> str:
    return f"hsl({zlib.crc32(engine.encode()) * 47 % 360} 55% 55%)"


def _box(x: float, y: float, width: float, height: float, engine: str, title: str) -> str:
    size = f'x="{x:.2f}" y="{y:.2f}" width="{max(width, 0.4):.2f}" height="{max(height, 0.4):.2f}"'
    return f'<rect {size} fill="{_color(engine)}"><title>{_text(title)}</title></rect>'


def _label(x: float, y: float, text: str, anchor: str = "end") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{_text(text)}</text>'


class _Chart:
    def __init__(self, spans: Sequence[TimedTask]) -> None:
        self._spans, self.total = spans, max((span.end for span in spans), default=0) or 1e-9

    def _x(self, seconds: float) -> float:
        return _LEFT + seconds / self.total * _WIDTH

    def _drawing(self, height: float, parts: Iterable[str]) -> str:
        ticks = (self.total * n / 5 for n in range(6))
        axis = (_label(self._x(t), height + 16, f"{t * 1e3:.3g} ms", "middle") for t in ticks)
        box = f"0 -8 {_LEFT + _WIDTH + 30} {height + 32}"
        return f'<svg viewBox="{box}" role="img">{"".join((*parts, *axis))}</svg>'

    def timeline(self) -> str:
        lanes = sorted({span.lane for span in self._spans})
        tops = {lane: index * _LANE for index, lane in enumerate(lanes)}
        parts = [_label(_LEFT - 8, top + 18, lane) for lane, top in tops.items()]
        for index, span in enumerate(self._spans):
            task, x, top = span.task, self._x(span.start), tops[span.lane]
            title = f"{index} {task.engine}, {span.seconds * 1e3:.3f} ms: {summary(task.nodes)}"
            box = _box(x, top, self._x(span.end) - x - 0.3, _LANE - 8, task.engine, title)
            parts.append(f'<a href="#t{index}">{box}</a>')
            for earlier in (self._spans[position] for position in task.waits):
                ends = f"M{self._x(earlier.end):.1f} {tops[earlier.lane] + 13}L{x:.1f} {top + 13}"
                parts.append(f'<path d="{ends}" stroke="black" stroke-width=".6"/>')
        return self._drawing(len(lanes) * _LANE, parts)

    def arenas(self, profile: Profile) -> Iterator[str]:
        for device in dict.fromkeys(x.device for x in profile.temporaries):
            own = [x for x in profile.temporaries if x.device == device]
            most = max(x.offset + x.size for x in own) or 1
            parts = [_label(_LEFT - 8, 4, f"{most / 2**20:.3g} MB"), _label(_LEFT - 8, _ARENA, "0")]
            for x in own:
                first, scale = self._spans[x.first], _ARENA / most
                left, right = self._x(first.start), self._x(self._spans[x.last].end)
                title = (
                    f"{x.size:,} bytes, tasks {x.first} to {x.last}: {summary(first.task.nodes)}"
                )
                top, height = _ARENA - (x.offset + x.size) * scale, x.size * scale - 0.5
                parts.append(_box(left, top, right - left - 0.3, height, first.task.engine, title))
            yield f"<h2>The arena on {_text(device)}</h2>"
            yield "<p>Each box is a temporary, in the colour of the task that writes it.</p>"
            yield self._drawing(_ARENA, parts)


def _rows(profile: Profile) -> Iterator[str]:
    total = sum(timing.seconds for timing in profile.timings) or 1e-9
    for index, x in sorted(enumerate(profile.timings), key=lambda pair: -pair[1].seconds):
        rate = f"{x.flops / max(x.seconds, 1e-9) / 1e9:.0f}" if x.flops else ""
        numbers = (index, f"{x.seconds * 1e3:.3f}", f"{x.seconds / total:.1%}", rate)
        words = (x.task.device, x.task.detail, summary(x.task.nodes))
        cells = [f'<td class="n">{number}' for number in numbers]
        cells.append(
            f'<td><i style="background:{_color(x.task.engine)}"></i>{_text(x.task.engine)}'
        )
        yield f'<tr id="t{index}">{"".join(cells)}{"".join(f"<td>{_text(x)}" for x in words)}'


def profile_page(model: str, profile: Profile) -> str:
    chart = _Chart(profile.spans())
    head = "".join(f'<th class="n">{name}' for name in ("Task", "ms", "Share", "GFLOP/s"))
    lines = (
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width">',
        f"<title>Profile of {_text(model)}</title><style>{_STYLE}</style>",
        f"<h1>Profile of {_text(model)}</h1>",
        f"<p>{chart.total * 1e3:.3f} ms in {len(profile.timings)} tasks. The CPU's peak is "
        f"{profile.peak_flops / 1e9:.0f} GFLOP/s, with threads: {profile.threads}.</p>",
        "<h2>Timeline</h2><p>Each task's median time, from when its queue and its fences let it "
        "start. Black lines are fences.</p>",
        chart.timeline(),
        *chart.arenas(profile),
        "<h2>Tasks, the longest first</h2>",
        f"<table><tr>{head}<th>Engine<th>Device<th>Detail<th>Nodes",
        *_rows(profile),
        "</table>",
    )
    return "\n".join(lines) + "\n"
