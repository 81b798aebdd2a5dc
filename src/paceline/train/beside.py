"""An evaluation from its start to its result, which may be played in another thread while training goes on."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

from paceline.data.stats import Stats
from paceline.envs.process import CLOSING_SECONDS
from paceline.policy.agent import Agent


class Played(NamedTuple):
    stats: Callable[[], Stats]  # It calls the episode hooks, so it is for the trainer's own thread.
    standing: tuple[int, ...] | None = (0, 0)  # What ranks it ahead of its score, or None if it cannot be the best.


class Trial:
    """Of `agents`, which are as they were at `steps`."""

    def __init__(self, steps: int, agents: dict[str, Agent], play: Callable[[], Any], *, parallel: bool) -> None:
        self.steps, self.agents, self._future = steps, agents, Future[Any]()
        if not parallel:
            self._future.set_result(play())
            return

        def run() -> None:
            try:
                self._future.set_result(play())
            except BaseException as error:
                self._future.set_exception(error)

        # An executor's thread would keep the process from ending.
        threading.Thread(target=run, name="paceline evaluation", daemon=True).start()

    @property
    def done(self) -> bool:
        return self._future.done()

    def result(self) -> Any:
        return self._future.result()

    def halt(self, copies: Any) -> None:
        """Ends it at the next step of its `copies`, if it has any."""
        if copies and not self.done:
            copies.halted = True
            wait([self._future], CLOSING_SECONDS)
