"""Holds back Ctrl-C and SIGTERM while the run is in a state that could not be saved."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self


class Signals:
    """Signals are held, except between `allow` and `hold`. A second Ctrl-C, a moment later, is never held."""

    def __init__(self) -> None:
        self.received: int | None = None
        self._received_at, self._held, self._delivered = 0.0, True, False
        self._handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {number: signal.signal(number, self._handle) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if self.received and not self._delivered:
            self._deliver(self.received, None)

    def allow(self) -> None:
        self._held = False
        if self.received:  # Also one that was raised inside a finaliser, where Python discards exceptions.
            self._deliver(self.received, None)

    def hold(self) -> None:
        self._held = True

    def _handle(self, number: int, frame: FrameType | None) -> None:
        insistent = self.received and number == signal.SIGINT and time.monotonic() - self._received_at > 1
        if not self.received:
            self.received, self._received_at = number, time.monotonic()
        if insistent or not self._held:
            self._deliver(number, frame)

    def _deliver(self, number: int, frame: FrameType | None) -> None:
        held, self._held, self._delivered = self._held, True, True
        if not callable(handler := self._handlers[number]):
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
        handler(number, frame)
        self.received, self._held, self._delivered = None, held, False  # The user's handler chose to go on.
