"""Results go to standard output, and all else to standard error."""

import json
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any

from paceline.data.estimate import Estimate
from paceline.data.stats import Stats, mean


def note(text: str) -> None:
    print(text, file=sys.stderr)


def keeping_output_clean(options: dict[str, Any]) -> AbstractContextManager:
    """With --json, what an environment or callback prints must not mix with the result."""
    return redirect_stdout(sys.stderr) if options.get("json") else nullcontext()


def show(options: dict[str, Any], result: dict[str, Any], lines: list[str]) -> None:
    print(json.dumps(result, allow_nan=False) if options.get("json") else "\n".join(lines))


def describe_estimates(estimates: Mapping[str, Estimate], gamma: float) -> list[str]:
    def spelt(figures: Any) -> list[str]:
        value, low, high = ("-" if x is None else f"{x:.5g}" for x in (figures.value, figures.low, figures.high))
        return [value, "-" if figures.value is None else f"{low} to {high}"]

    rows = [["estimator", "value", "95% interval", "difference", "95% interval", "ESS", ""]]
    reasons: dict[str, list[str]] = {}
    for name, each in estimates.items():
        difference = spelt(each.difference) if each.difference else ["", ""]
        rows.append([name, *spelt(each), *difference, f"{each.ess:,.1f}", "" if each.reliable else "UNRELIABLE"])
        if each.reason:
            reasons.setdefault(each.reason, []).append(name)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    title = (
        f"Mean return of the {each.scored} policy, with gamma {gamma:g}. Differences are from the logs' own, behavior."
    )
    lines = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows]
    return [title, *lines, *(f"{', '.join(names)}: {reason}" for reason, names in reasons.items())]


def describe_stats(stats: Stats) -> list[str]:
    spread = f"{stats.return_mean:.6g} ± {stats.return_std:.3g}"
    lines = [f"Return {spread} (mean ± std of {stats.episodes:,} episodes), mean length {stats.length_mean:.6g}"]
    if not stats.matches:  # There, both sides take each seat, so that a seat's mean mixes them.
        lines += [f"{agent}: mean return {mean(returns):.6g}" for agent, returns in stats.agent_returns.items()]
    for opponent, match in stats.matches.items():
        for seat, own in {"all seats": match, **match.seats}.items():
            lines.append(f"Against {opponent}, from {seat}: {own.wins:,} won, {own.draws:,} drawn, {own.losses:,} lost")
    return lines + [f"{name}: mean {m.mean:.6g}, min {m.min:.6g}, max {m.max:.6g}" for name, m in stats.metrics.items()]
