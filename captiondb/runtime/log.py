"""The logger that captiondb writes to: loguru's own, with messages made safe for a terminal."""

import loguru

from captiondb.errors import printable


def _escape(record: "loguru.Record") -> None:
    record["message"] = printable(record["message"])


logger = loguru.logger.patch(_escape)
