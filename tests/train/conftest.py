import itertools
import os

import pytest

from frnn.train.loader import Loader


@pytest.fixture
def signal_at(monkeypatch):
    """Sends this process a real signal as it comes to certain updates, counted over all jobs."""

    def arrange(updates, number):
        count, serve = itertools.count(1), Loader.batch

        def signalling(*arguments):
            if next(count) in updates:
                os.kill(os.getpid(), number)
            return serve(*arguments)

        monkeypatch.setattr(Loader, "batch", signalling)

    return arrange
