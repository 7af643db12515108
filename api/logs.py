"""The server's log: one event to a line, on standard error."""

import logging
import sys

import structlog

from farm.spec.settings import ServerSettings


def configure_logs(settings: ServerSettings) -> None:
    is_text = settings.log_format == "text" or (settings.log_format == "auto" and sys.stderr.isatty())
    renderer = (
        structlog.dev.ConsoleRenderer(colors=sys.stderr.isatty(), repr_native_str=True)
        if is_text
        else structlog.processors.JSONRenderer()
    )
    handler = logging.StreamHandler()
    handler.setFormatter(
        structlog.stdlib.ProcessorFormatter(
            # structlog calls every record of the standard `logging` module foreign, so this covers our own too.
            foreign_pre_chain=[
                structlog.processors.TimeStamper("iso"),
                structlog.stdlib.add_log_level,
                structlog.stdlib.add_logger_name,
                structlog.stdlib.ExtraAdder(),
                # Tracebacks stay plain text, since richer ones show local variables, which may be secrets.
                structlog.processors.format_exc_info,
            ],
            processors=[structlog.stdlib.ProcessorFormatter.remove_processors_meta, renderer],
        )
    )
    # Libraries stay at WARNING whatever `log_level` is, since boto3's debug lines hold credentials.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    for layer in ("api", "farm", "workers", "cache"):
        logging.getLogger(layer).setLevel(settings.log_level.upper())
