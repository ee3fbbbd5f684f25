"""Structured logs on stderr: JSON lines for a collector, key=value for a terminal."""

import logging
import sys

import structlog
from structlog.typing import EventDict, Processor

from gpuslice.domain.text import printable


def configure_logging(level: str = "info") -> None:
    renderer: Processor = (
        structlog.processors.KeyValueRenderer(key_order=["timestamp", "level", "event"])
        if sys.stderr.isatty()
        else structlog.processors.JSONRenderer()
    )
    steps: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso"),
        structlog.processors.format_exc_info,
        _spell_out_controls,
    ]
    structlog.configure(
        processors=[*steps, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(logging.getLevelName(level.upper())),
        logger_factory=structlog.WriteLoggerFactory(sys.stderr),
    )
    # The warnings of asyncio, uvicorn and other libraries quote what they were sent, too.
    if handler := logging.lastResort:
        handler.setFormatter(structlog.stdlib.ProcessorFormatter(renderer, foreign_pre_chain=steps))


def _spell_out_controls(_logger: object, _method: str, event: EventDict) -> EventDict:
    """JSON's own escapes would not do: a collector or jq undoes them."""
    return {
        key: "\n".join(map(printable, value.split("\n"))) if key == "exception" else _shown(value)
        for key, value in event.items()
    }


def _shown(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_shown, value))
    if isinstance(value, dict):
        return {_shown(key): _shown(each) for key, each in value.items()}
    return printable(value) if isinstance(value, str) else value
