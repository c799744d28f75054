"""The one error that users are meant to see."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Something that the user gave cannot be used.

    The message names the file, the place and the cause. Commands print it without a traceback and
    exit with status 2. Any other exception is a defect in frnn.
    """


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a hint to append to an error message; it is empty if no known word is close."""
    by_folded = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(word.casefold(), by_folded, n=1)
    return f"; did you mean '{by_folded[close[0]]}'?" if close else ""


@contextmanager
def errors_named(place: object) -> Iterator[None]:
    """Put `place` before the message of an InputError from within the block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error
