"""Writes the kernel dispatcher's log messages to nnU-Net's training log."""

import logging
from pathlib import Path

from wmcg_nnunet.ops import dispatch


class _TrainingLogHandler(logging.Handler):
    def __init__(self, log_file: Path | None) -> None:
        super().__init__()
        self.log_file = log_file

    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage())
        if self.log_file and self.log_file.exists():
            with self.log_file.open("a", encoding="utf-8") as log:
                print(record.getMessage(), file=log)


def redirect_notices(log_file: Path | None) -> None:
    """Send the dispatcher's messages to the console and `log_file`, instead of an earlier trainer's log file."""
    other_handlers = [handler for handler in dispatch.logger.handlers if not isinstance(handler, _TrainingLogHandler)]
    dispatch.logger.handlers = [*other_handlers, _TrainingLogHandler(log_file)]
