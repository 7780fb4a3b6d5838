"""Turns SIGTERM, SIGUSR1 and Ctrl-C into a request to stop, which training checks between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


def get_exit_status(signal_number: int) -> int:
    """nnU-Net 2.9 exits with 0 after SIGUSR1, and its launcher treats any other status as a crash."""
    return 0 if signal_number == signal.SIGUSR1 else 128 + signal_number


class StopRequest:
    def __init__(self) -> None:
        self.signal_number = 0
        self._handled_signals: tuple[signal.Signals, ...] = ()
        self._group: Any = None

    @contextmanager
    def listen(self, is_distributed: bool = False) -> Iterator[None]:
        # A CPU group, so that polling does not wait for the GPUs.
        self._group = dist.new_group(backend="gloo") if is_distributed else None
        self._handled_signals = SIGNALS if threading.current_thread() is threading.main_thread() else ()
        previous_handlers = {number: signal.signal(number, self.handle_signal) for number in self._handled_signals}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)

    def handle_signal(self, number: int, frame: object = None) -> None:
        self.signal_number = number

    def poll(self, local_signal_number: int = 0) -> int:
        """Return the signal that any rank has received, or 0. All ranks must call this together."""
        # When Triton compiles a kernel, its LLVM installs native handlers that discard these signals.
        for handled in self._handled_signals:
            signal.signal(handled, self.handle_signal)
        number = self.signal_number or local_signal_number
        if self._group is None:
            return number
        maximum = torch.tensor([number])
        dist.all_reduce(maximum, dist.ReduceOp.MAX, self._group)
        return int(maximum)

    def wait_for_all_ranks(self) -> None:
        if self._group is not None:
            dist.barrier(self._group)
