"""Holds back Ctrl-C and SIGTERM while a run is in a state that could not be saved."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Self


class _Dispatcher:
    """One handler for all runs, since their iterations may overlap and end in any order."""

    def __init__(self) -> None:
        self.runs: list[Signals] = []
        self.received: int | None = None
        self._received_at, self._raised = 0.0, False
        self._handlers: dict[int, Any] = {}

    def add(self, run: "Signals") -> None:
        if not self._handlers:
            self._handlers = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        self.runs.append(run)

    def remove(self, run: "Signals") -> None:
        self.runs.remove(run)
        try:
            if not self._raised:
                self.deliver_if_allowed()
        finally:
            if not self.runs and _in_main_thread():
                handlers, self._handlers, self.received, self._raised = self._handlers, {}, None, False
                for number, handler in handlers.items():
                    signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def deliver_if_allowed(self, frame: FrameType | None = None) -> None:
        if self.received and not any(run.held for run in self.runs):
            self._deliver(self.received, frame)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if not self.received:
            self.received, self._received_at = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._received_at > 1:
            self._deliver(number, frame)  # The user insists. Launchers that pass a signal on repeat it sooner.
        self.deliver_if_allowed(frame)

    def _deliver(self, number: int, frame: FrameType | None) -> None:
        try:
            if not callable(handler := self._handlers[number]):
                raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
            handler(number, frame)
        except BaseException:
            self._raised = True
            for run in self.runs:
                run.held = True
            for run in self.runs.copy():
                run.end_if_suspended()
            raise
        self.received = None  # The user's own handler chose to go on.


_dispatcher = _Dispatcher()


class Signals:
    """Signals are held, except between `allow` and `hold`.

    `end_if_suspended` must end the run if it waits at a `yield`, where no exception would reach it.
    """

    def __init__(self, end_if_suspended: Callable[[], None] = lambda: None) -> None:
        self.held, self.end_if_suspended = True, end_if_suspended

    def __enter__(self) -> Self:
        self._watching = _in_main_thread()
        if self._watching:
            _dispatcher.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        if self._watching:
            _dispatcher.remove(self)

    @property
    def received(self) -> bool:
        return self._watching and _dispatcher.received is not None

    def allow(self) -> None:
        self.held = False
        if _dispatcher.received and self._watching:  # Also one raised in a finaliser, where Python discards it.
            _dispatcher.deliver_if_allowed()

    def hold(self) -> None:
        self.held = True

    @contextmanager
    def allowed(self) -> Iterator[None]:
        try:
            self.allow()
            yield
        finally:
            self.hold()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
