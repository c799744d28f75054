"""HTTP downloads that end whole or not at all."""

import http.client
import logging
import threading
import urllib.error
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tenacity

from frnn.primitives.files import atomic

log = logging.getLogger(__name__)

MAX_DOCUMENT_BYTES = 2**26
MAX_FILE_BYTES = 2**32
_BLOCK_BYTES = 2**16
_WORTH_RETRYING = (408, 425, 429)
_LONGEST_WAIT = 60.0


class FetchError(Exception):
    """Something could not be fetched; the message says what and why."""


class Absent(FetchError):
    """The server says that it has no such file."""


class Refused(FetchError):
    """The server denies access. Some object stores also answer so for a file that is absent."""


class Unreachable(FetchError):
    """The server or the network failed in a way that may pass, so the request is retried."""

    def __init__(self, url: str, cause: object, retry_after: float = 0.0) -> None:
        super().__init__(f"{url}: {str(cause) or type(cause).__name__}")
        self.retry_after = retry_after


class Client:
    """Shared between threads. The wait before a retry starts at `backoff` seconds and doubles."""

    def __init__(self, retries: int = 5, backoff: float = 0.5, timeout: float = 30.0) -> None:
        self._timeout, self._stopped = timeout, threading.Event()
        # Jitter keeps the threads from coming back all together.
        self._backoff = tenacity.wait_exponential(backoff) + tenacity.wait_random(0, backoff)
        self._retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Unreachable),
            stop=tenacity.stop_after_attempt(1 + retries),
            wait=self._wait,
            sleep=tenacity.sleep_using_event(self._stopped),
            before_sleep=tenacity.before_sleep_log(log, logging.DEBUG),
            reraise=True,
        )

    def stop(self) -> None:
        """Make every download, under way or to come, fail soon."""
        self._stopped.set()

    def read(self, url: str) -> bytes:
        return self._retrying(lambda: b"".join(self._blocks(url, MAX_DOCUMENT_BYTES)))

    def save(self, url: str, path: Path) -> int:
        """Write the file atomically, and give its size in bytes."""

        def attempt() -> int:
            with atomic(path) as scratch, scratch.open("wb") as file:
                return sum(map(file.write, self._blocks(url, MAX_FILE_BYTES)))

        return self._retrying(attempt)

    def _wait(self, state: Any) -> float:
        asked = state.outcome.exception().retry_after
        return min(max(self._backoff(state), asked), _LONGEST_WAIT)

    def _blocks(self, url: str, limit: int) -> Iterator[bytes]:
        """The body of the reply, which must have the announced length and at most `limit` bytes."""
        self._raise_if_stopped(url)
        request = urllib.request.Request(url, headers={"User-Agent": "frnn"})
        try:
            with urllib.request.urlopen(request, timeout=self._timeout) as response:
                expected, size = response.length, 0
                if expected is None and not response.chunked:
                    raise Unreachable(url, "the reply has no length, so it may have been cut short")
                while block := response.read(_BLOCK_BYTES):
                    size += len(block)
                    if max(size, expected or 0) > limit:
                        raise FetchError(f"{url}: is over the limit of {limit:,} bytes")
                    self._raise_if_stopped(url)
                    yield block
        except urllib.error.HTTPError as reply:
            reply.close()
            raise _status_error(url, reply) from None
        except (OSError, http.client.HTTPException) as error:
            raise Unreachable(url, getattr(error, "reason", error)) from None
        if expected not in (None, size):
            raise Unreachable(url, f"only {size:,} of {expected:,} bytes came")

    def _raise_if_stopped(self, url: str) -> None:
        if self._stopped.is_set():
            raise FetchError(f"{url}: stopped")


def _status_error(url: str, reply: urllib.error.HTTPError) -> FetchError:
    status = f"HTTP {reply.code}"
    if reply.code >= 500 or reply.code in _WORTH_RETRYING:
        asked = reply.headers.get("Retry-After", "")
        return Unreachable(url, status, float(asked) if asked.isdecimal() else 0.0)
    kinds = {404: Absent, 410: Absent, 401: Refused, 403: Refused}
    return kinds.get(reply.code, FetchError)(f"{url}: {status}")
