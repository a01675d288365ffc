"""Log set-up: readable lines on a terminal, JSON anywhere else."""

import logging
from typing import TextIO

import structlog


def configure_logging(stream: TextIO, level: int = logging.INFO) -> None:
    """Send tesferry's log to `stream`. Libraries stay silent: their logs hold signed URLs."""
    logging.getLogger().addHandler(logging.NullHandler())
    renderer: structlog.typing.Processor = (
        structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback)
        if stream.isatty()
        else structlog.processors.JSONRenderer()
    )
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(stream),
    )
