"""Stopping cleanly on Ctrl-C, SIGTERM and SIGHUP."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def handle_stop_signals(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Install `handler` for SIGINT, SIGTERM and SIGHUP. Under nohup, SIGHUP stays ignored."""
    if threading.current_thread() is not threading.main_thread():  # only it can set handlers
        yield
        return
    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal_numbers.append(signal.SIGHUP)
    previous_handlers = {number: signal.signal(number, handler) for number in signal_numbers}
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


@contextmanager
def watch_stop_signals() -> Iterator[Callable[[], bool]]:
    """Turn a stop signal into a flag that a loop can poll. A second Ctrl-C stops at once."""
    requested = threading.Event()

    def request_stop(*_: object) -> None:
        requested.set()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with handle_stop_signals(request_stop):
        yield requested.is_set
