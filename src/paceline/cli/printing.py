"""Results go to standard output, and all else to standard error."""

import json
import sys
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any

from paceline.data.stats import Stats, mean


def note(text: str) -> None:
    print(text, file=sys.stderr)


def keeping_output_clean(options: dict[str, Any]) -> AbstractContextManager:
    """With --json, what an environment or callback prints must not mix with the result."""
    return redirect_stdout(sys.stderr) if options.get("json") else nullcontext()


def show(options: dict[str, Any], result: dict[str, Any], lines: list[str]) -> None:
    print(json.dumps(result, allow_nan=False) if options.get("json") else "\n".join(lines))


def describe_stats(stats: Stats) -> list[str]:
    spread = f"{stats.return_mean:.6g} ± {stats.return_std:.3g}"
    lines = [f"Return {spread} (mean ± std of {stats.episodes:,} episodes), mean length {stats.length_mean:.6g}"]
    lines += [f"{agent}: mean return {mean(returns):.6g}" for agent, returns in stats.agent_returns.items()]
    for opponent, match in stats.matches.items():
        for seat, own in {"all seats": match, **match.seats}.items():
            lines.append(f"Against {opponent}, from {seat}: {own.wins:,} won, {own.draws:,} drawn, {own.losses:,} lost")
    return lines + [f"{name}: mean {m.mean:.6g}, min {m.min:.6g}, max {m.max:.6g}" for name, m in stats.metrics.items()]
