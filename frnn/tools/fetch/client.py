"""HTTP downloads that end whole or not at all."""

import http.client
import io
import logging
import random
import threading
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import IO, TypeVar

from frnn.primitives.files import atomic

log = logging.getLogger(__name__)

MAX_DOCUMENT_BYTES = 2**26
MAX_FILE_BYTES = 2**32
_BLOCK_BYTES = 2**16
_WORTH_RETRYING = (408, 425, 429)
_LONGEST_WAIT = 60.0

T = TypeVar("T")


class FetchError(Exception):
    """Something could not be fetched; the message says what and why."""


class Absent(FetchError):
    """The server says that it has no such thing."""


class Refused(FetchError):
    """The server will not give it. Some stores say this of what they do not have."""


class Unreachable(FetchError):
    """Every attempt failed, in a way that may pass."""


class _Setback(Exception):
    def __init__(self, cause: object, wait: float = 0.0) -> None:
        super().__init__(str(cause) or type(cause).__name__)
        self.wait = wait


class Client:
    """Shared between threads. The wait before a retry starts at `backoff` seconds and doubles."""

    def __init__(self, retries: int = 5, backoff: float = 0.5, timeout: float = 30.0) -> None:
        self._retries, self._backoff, self._timeout = retries, backoff, timeout
        self._stopped = threading.Event()

    def stop(self) -> None:
        """Make every download, under way or to come, fail soon."""
        self._stopped.set()

    def read(self, url: str) -> bytes:
        def attempt() -> bytes:
            body = io.BytesIO()
            self._copy(url, body, MAX_DOCUMENT_BYTES)
            return body.getvalue()

        return self._persist(url, attempt)

    def save(self, url: str, path: Path) -> int:
        """Write the file atomically, and give its size in bytes."""

        def attempt() -> int:
            with atomic(path) as scratch, scratch.open("wb") as file:
                return self._copy(url, file, MAX_FILE_BYTES)

        return self._persist(url, attempt)

    def _persist(self, url: str, attempt: Callable[[], T]) -> T:
        tries, wait = 0, 0.0
        while not self._stopped.wait(wait):
            try:
                return attempt()
            except _Setback as setback:
                tries += 1
                if tries > self._retries:
                    raise Unreachable(f"{url}: {setback}, on attempt {tries}") from None
                # Jitter keeps the threads from coming back all together.
                pause = self._backoff * 2 ** (tries - 1) * random.uniform(0.5, 1.0)
                wait = min(max(pause, setback.wait), _LONGEST_WAIT)
                log.debug("%s: %s; trying again in %.1f s", url, setback, wait)
        raise FetchError(f"{url}: stopped")

    def _copy(self, url: str, sink: IO[bytes], limit: int) -> int:
        """Faults of the network are setbacks; those of the disk pass through as they are."""
        with self._open(url) as response:
            expected, size = response.length, 0
            if expected is None and not response.chunked:
                raise _Setback("the reply has no length, so it may have been cut short")
            while block := _next_block(response):
                size += sink.write(block)
                if max(size, expected or 0) > limit:
                    raise FetchError(f"{url}: is over the limit of {limit:,} bytes")
                if self._stopped.is_set():
                    raise FetchError(f"{url}: stopped")
        if expected not in (None, size):
            raise _Setback(f"only {size:,} of {expected:,} bytes came")
        return size

    def _open(self, url: str) -> http.client.HTTPResponse:
        request = urllib.request.Request(url, headers={"User-Agent": "frnn"})
        try:
            return urllib.request.urlopen(request, timeout=self._timeout)
        except urllib.error.HTTPError as error:
            error.close()
            status = f"HTTP {error.code}"
            if error.code >= 500 or error.code in _WORTH_RETRYING:
                asked = error.headers.get("Retry-After", "")
                raise _Setback(status, float(asked) if asked.isdecimal() else 0.0) from None
            kind = {404: Absent, 410: Absent, 401: Refused, 403: Refused}.get(error.code)
            raise (kind or FetchError)(f"{url}: {status}") from None
        except (OSError, http.client.HTTPException) as error:
            raise _Setback(getattr(error, "reason", error)) from None


def _next_block(response: http.client.HTTPResponse) -> bytes:
    try:
        return response.read(_BLOCK_BYTES)
    except (OSError, http.client.HTTPException) as error:
        raise _Setback(error) from None
