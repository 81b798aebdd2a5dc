"""A run that learns from logs alone. Its steps are updates."""

import time
from typing import Any

from paceline.data.spaces import Spaces
from paceline.data.stats import Stats
from paceline.errors import PacelineError
from paceline.train.signals import Signals
from paceline.train.solo import OnePolicy


class Offline(OnePolicy):
    def open(self, stored: dict[str, Any] | None, owner: str) -> None:
        feed: Any = self.config.feed
        raw: Spaces = feed.described.spaces
        if self.config.record:
            raise PacelineError("record keeps the episodes that a run collects, and this one collects none.")
        self.open_policy(raw, lambda: all(dataset.mask_size for dataset in feed.datasets), 0, stored, owner)

    def advance(self, signals: Signals, until: int) -> None:
        signals.allow()
        signals.hold()
        started, learning, self.whole = time.perf_counter(), self.learning, False
        learning.learn_from_logs()
        self.end_round(started, Stats())

    def collecting_state(self) -> dict[str, Any]:
        return {}

    def restore_collecting(self, state: dict[str, Any]) -> None:
        """There is none."""
