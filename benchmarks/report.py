"""Results as text, as a Markdown table and as a bar chart."""

import html
import math
import os
import platform
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from benchmarks.rows import Contender, Result, Target
from benchmarks.supervisors import Lite


class Verdict(NamedTuple):
    text: str
    met: bool = False
    ratio: float | None = None
    rival: str = ""


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def machine() -> str:
    facts = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    model = next((value for key, _, value in facts if "model name" in key), platform.machine())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model.strip()}, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, "
        f"Linux {platform.release().partition('-')[0]}, Python {platform.python_version()}"
    )


def advantage(result: Result, peer: Contender) -> float | None:
    """How many times as good as the peer's our median is."""
    if {Lite, peer} & result.failures.keys() or peer not in result.samples:
        return None
    ours, theirs = median(result.samples[Lite]), median(result.samples[peer])
    above, below = (ours, theirs) if result.row.unit == "MB/s" else (theirs, ours)
    return above / below if below > 0 else None


def judge(result: Result, target: Target) -> Verdict:
    if Lite in result.failures:
        return Verdict("failed")
    if not target.peers:
        met = max(result.samples[Lite]) == 0
        return Verdict(f"none at all: {'met' if met else 'missed'}", met)
    ratios = {peer.name: advantage(result, peer) for peer in target.peers}
    measured = {name: ratio for name, ratio in ratios.items() if ratio is not None}
    absent = ", ".join(name for name in ratios if name not in measured)
    if not measured:
        return Verdict(f"not judged without {absent}")
    rival = min(measured, key=measured.__getitem__)
    met = measured[rival] >= target.times
    text = f"{figure(measured[rival])}x {rival}, target {target.times:.2g}x: "
    text += ("met" if met else "missed") + (f" (without {absent})" if absent else "")
    return Verdict(text, met, measured[rival], rival)


def spread(samples: list[float]) -> str:
    return f"{figure(min(samples))} to {figure(max(samples))}" if len(samples) > 1 else ""


def text(result: Result) -> str:
    lines = [f"{result.row.name}: {result.title} ({result.row.unit})"]
    for contender, samples in result.samples.items():
        if failure := result.failures.get(contender):
            lines.append(f"  {contender.name:<17} FAILED: {failure}")
            continue
        ratio = contender is not Lite and advantage(result, contender)
        lines.append(
            f"  {contender.name:<17}{figure(median(samples)):>9}  {spread(samples):<20}"
            f"n={len(samples):<4}{f'{figure(ratio)}x' if ratio else '':>9}"
            f"{'  (floor)' if contender is result.row.floor else ''}".rstrip()
        )
    lines += [f"  => {judge(result, target).text}" for target in result.row.targets]
    return "\n".join(lines) + "\n"


def markdown(results: list[Result]) -> str:
    table = [["Work", Lite.name, "Peers", "Floor", "Times as good"]]
    for result in results:
        cells = {
            contender: "failed" if contender in result.failures else figure(median(samples))
            for contender, samples in result.samples.items()
        }
        ours = cells.pop(Lite)
        if Lite not in result.failures and (span := spread(result.samples[Lite])):
            ours += f" ({span})"
        floor = cells.pop(result.row.floor) if result.row.floor else ""
        peers = ", ".join(f"{peer.name} {cell}" for peer, cell in cells.items())
        verdicts = "; ".join(judge(result, target).text for target in result.row.targets)
        table.append([f"{result.title} ({result.row.unit})", ours, peers, floor, verdicts])
    return markdown_table(table)


def markdown_table(table: list[list[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in table)
    return "\n".join([head, "|---" * len(table[0]) + "|", *body, "", f"Measured on {machine()}.\n"])


def chart(results: list[Result]) -> str:
    """A bar for each target, on a log scale: right of the line we are ahead."""
    bars = [
        (result.title, verdict, math.log2(verdict.ratio), math.log2(target.times))
        for result in results
        for target in result.row.targets
        if (verdict := judge(result, target)).ratio
    ]
    ends = [end for _, _, *pair in bars for end in pair]
    low, high = min([0, *ends]), max([1, *ends])
    left, span, step = 300, 300, 24
    height = step * len(bars) + 48

    def x(power: float) -> float:
        return round(left + span * (power - low) / (high - low), 1)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{height}" '
        f'viewBox="0 0 740 {height}" font-family="sans-serif" font-size="12" fill="#222">',
        f'<rect width="740" height="{height}" fill="#fff"/>',
        '<text x="370" y="20" text-anchor="middle" font-weight="bold">Times as good as the peer '
        "(log scale; a tick marks the target, and orange misses it)</text>",
    ]
    for number, (title, verdict, reached, wanted) in enumerate(bars):
        y = 36 + step * number
        label = html.escape(f"{figure(2**reached)}x {verdict.rival}")
        parts += [
            f'<text x="{left - 10}" y="{y + 12}" text-anchor="end">{html.escape(title)}</text>',
            f'<path d="M{x(0)} {y + 8}H{x(reached)}" stroke-width="16" '
            f'stroke="{"#3b7dd8" if verdict.met else "#e08a1e"}"/>',
            f'<path d="M{x(wanted)} {y - 2}v20" stroke="#222" stroke-width="2"/>',
            f'<text x="{x(max(0, reached, wanted)) + 6:.1f}" y="{y + 12}">{label}</text>',
        ]
    parts.append(f'<path d="M{x(0)} 30V{height - 12}" stroke="#888"/></svg>\n')
    return "\n".join(parts)
