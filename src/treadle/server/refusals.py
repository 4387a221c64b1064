"""What a client is told of a failure, and the log line that it leaves, on HTTP and gRPC alike."""

import errno
import logging

from treadle.errors import RequestError, UnavailableError

logger = logging.getLogger(__name__)

MAX_CAUSE_CHARS = 400
_MAX_ROUTE_CHARS = 200
_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM}


def as_refusal(error: Exception) -> RequestError:
    """The text of an error that was not meant for a client stays in the log."""
    if isinstance(error, RequestError):
        return error
    if isinstance(error, MemoryError):
        return UnavailableError("the server has too little memory for this request")
    if isinstance(error, OSError) and error.errno in _SHORTAGES:
        return UnavailableError(f"the server cannot take this request now: {error.strerror}")
    return RequestError("internal error; see the server's log", status=500)


def log_refusal(route: str, address: str, status: object, cause: str) -> None:
    """A client chose these texts, so they are cut, and quoted for whatever handler gets them."""
    route, cause = route[:_MAX_ROUTE_CHARS], cause[:MAX_CAUSE_CHARS]
    logger.info("Refused %r from %s with %s: %r", route, address, status, cause)
