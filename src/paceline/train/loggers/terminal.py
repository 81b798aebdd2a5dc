"""Progress on standard error: a live display in a terminal, and a plain line now and then elsewhere."""

import sys
import time
from collections import deque
from datetime import timedelta
from typing import Any

from paceline.data.estimate import Estimate
from paceline.data.report import Report
from paceline.data.stats import Stats, mean
from paceline.train.loggers.base import Logger, Run

_BARS = "▁▂▃▄▅▆▇█"
_CURVE_POINTS = 48
_SECONDS_BETWEEN_FRAMES, _SECONDS_BETWEEN_LINES = 0.25, 5.0


class Curve:
    """Means over stretches of equal length, which double as the run grows."""

    def __init__(self) -> None:
        self.points: list[float] = []
        self._stretch, self._open = 1, list[float]()

    def add(self, value: float) -> None:
        self._open.append(value)
        if len(self._open) == self._stretch:
            self.points.append(mean(self._open))
            self._open = []
        if len(self.points) == _CURVE_POINTS:
            self.points = [mean(pair) for pair in zip(self.points[::2], self.points[1::2], strict=True)]
            self._stretch *= 2

    def __str__(self) -> str:
        low, high = min(self.points, default=0), max(self.points, default=0)
        return "".join(_BARS[round((point - low) / (high - low or 1) * (len(_BARS) - 1))] for point in self.points)


def _brief(estimate: Estimate) -> str:
    return f"{estimate.value:.4g} ({estimate.low:.4g} to {estimate.high:.4g})" if estimate.reliable else "unreliable"


class TerminalLogger(Logger):
    def open(self, run: Run) -> None:
        self._title = f"{run.settings['algorithm']} on {run.settings['env']}"
        self._returns: deque[float] = deque(maxlen=20)
        self._curve = Curve()
        self._evaluation, self._estimates = Stats(), list[str]()

    def start(self, steps: int, goal: int) -> None:
        self._steps, self._goal, self._unshown = steps, goal, False
        self._first: tuple[int, float] | None = None  # The first round compiles, so the rate is measured after it.
        self._shown_at, self._live = time.monotonic(), None
        if sys.stderr.isatty():
            from rich.console import Console
            from rich.live import Live

            self._live = Live(
                self._frame(), console=Console(stderr=True), auto_refresh=False, redirect_stdout=sys.stdout.isatty()
            )
            self._live.start(refresh=True)

    def write(self, report: Report) -> None:
        self._steps, self._unshown, now = report.steps, True, time.monotonic()
        if self._first is None and report.updates:
            self._first = report.steps, now
        self._written_at = now
        if report.collected.return_mean is not None:
            self._returns.extend(report.collected.returns)
            self._curve.add(report.collected.return_mean)
        if report.evaluation:
            self._evaluation = report.evaluation
        if report.estimates:
            self._estimates = [f"{name} {_brief(each)}" for name, each in report.estimates.items()]
        wait = _SECONDS_BETWEEN_FRAMES if self._live else _SECONDS_BETWEEN_LINES
        if report.evaluation or report.estimates or now - self._shown_at > wait:
            self._show()

    def stop(self) -> None:
        if self._unshown:
            self._show()
        if self._live:
            self._live.stop()

    def _show(self) -> None:
        self._shown_at, self._unshown = time.monotonic(), False
        if self._live:
            self._live.update(self._frame(), refresh=True)
        else:
            print(", ".join([*self._pace(), *self._scores()]), file=sys.stderr, flush=True)

    def _pace(self) -> list[str]:
        parts = [f"step {self._steps:,} of {self._goal:,}"]
        if self._first and self._steps > self._first[0]:
            rate = (self._steps - self._first[0]) / max(self._written_at - self._first[1], 1e-9)
            left = min(max(self._goal - self._steps, 0) / rate, 1e12)
            parts += [f"{rate:,.0f} steps/s", f"{timedelta(seconds=round(left))} left"]
        return parts

    def _scores(self) -> list[str]:
        scores = {"return": mean(self._returns) if self._returns else None, "evaluation": self._evaluation.return_mean}
        parts = [f"{name} {value:.5g}" for name, value in scores.items() if value is not None]
        parts += [f"beats {opponent} {own.win_rate:.0%}" for opponent, own in self._evaluation.matches.items()]
        parts += self._estimates
        return parts if self._evaluation.elo is None else [*parts, f"Elo {self._evaluation.elo:.0f}"]

    def _frame(self) -> Any:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        bar = Table.grid(padding=(0, 2))
        bar.add_row(ProgressBar(max(self._goal, 1), self._steps, width=20), Text("  ".join(self._pace())))
        scores = Text("  ".join(self._scores()) + "  ").append(str(self._curve), "cyan")
        return Group(Text(self._title, "bold"), bar, scores)
