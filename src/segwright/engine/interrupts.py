"""Ctrl-C, SIGTERM and a closed terminal end a run between two steps, where its state can be saved."""

import signal
import threading
from typing import Any, Self

from segwright.engine.loop import Loop, Plugin
from segwright.engine.protocols import Report, Stop

_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK")  # Windows lacks SIGHUP, and only Windows has SIGBREAK


class Interrupts(Plugin):
    """A plug-in that defers the first signal and stops the loop. The signal is raised when the `with` block ends."""

    name = "interrupts"

    def __init__(self) -> None:
        super().__init__()
        self._received: signal.Signals | None = None
        self._handlers: dict[signal.Signals, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            known = [getattr(signal, name) for name in _SIGNALS if hasattr(signal, name)]
            handled = [n for n in known if signal.getsignal(n) not in (None, signal.SIG_IGN)]
            self._handlers = {number: signal.signal(number, self._receive) for number in handled}
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._restore()
        if self._received and kind is None:
            signal.raise_signal(self._received)

    def after_step(self, loop: Loop, report: Report) -> Stop | None:
        return Stop(self._received.name, finished=False) if self._received else None

    def _receive(self, number: int, _: object) -> None:
        self._received = signal.Signals(number)
        self._restore()  # a second signal acts at once

    def _restore(self) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
