"""Shows the messages that the lower layers log."""

import logging
import sys

from tqdm.auto import tqdm


class _StderrHandler(logging.Handler):
    """Writes above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + record.getMessage(), sys.stderr)


def show_log_messages() -> None:
    """Print the "frcnn" logger's messages on stderr. Calling it again has no effect."""
    logger = logging.getLogger("frcnn")
    if not logger.handlers:
        logger.addHandler(_StderrHandler())
        logger.setLevel(logging.INFO)
