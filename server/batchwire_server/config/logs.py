"""Log output for the server's own processes. Importing batchwire configures nothing."""

import json
import logging
from datetime import UTC, datetime

from batchwire_server.config.server import ServerSettings
from batchwire_server.sources.storage.urls import without_url_secrets


def escape_controls(text: str, keep: str = "") -> str:
    """Messages quote data, and a terminal obeys the control characters in it. Those in `keep` are let through."""
    if text.isprintable():
        return text
    return "".join(one if one.isprintable() or one in keep else one.encode("unicode_escape").decode() for one in text)


class _PlainFormatter(logging.Formatter):
    """The log format for terminals."""

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)-7s %(message)s", "%H:%M:%S")

    def format(self, record: logging.LogRecord) -> str:
        # Further lines are indented, so that no quoted text can pass for an entry of its own.
        text = without_url_secrets(super().format(record).rstrip())
        return escape_controls(text, keep="\n\t").replace("\n", "\n    ")


class _JsonFormatter(logging.Formatter):
    """The log format of one JSON object a line."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": without_url_secrets(record.getMessage()),
        }
        if record.exc_info:
            entry["traceback"] = without_url_secrets(self.formatException(record.exc_info))
        return json.dumps(entry)


def configure_logs(settings: ServerSettings) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if settings.log_format == "json" else _PlainFormatter())
    own = logging.getLevelNamesMapping()[settings.log_level.upper()]
    levels = dict.fromkeys(("batchwire", "batchwire_server"), own)
    levels |= dict.fromkeys(("uvicorn", "asyncio", "py.warnings"), max(own, logging.WARNING))
    for name, level in levels.items():
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(level)
    logging.captureWarnings(True)
    logging.lastResort = logging.StreamHandler()  # For the loggers of user code that has set up none.
    logging.lastResort.setLevel(logging.WARNING)
    logging.lastResort.setFormatter(handler.formatter)
