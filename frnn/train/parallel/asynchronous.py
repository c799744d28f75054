"""Ranks at their own pace, around a parameter server that runs as a thread of rank 0."""

import contextlib
import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from frnn.hardware.devices import first_replica, replicate, spread
from frnn.hardware.world import World
from frnn.train.parallel.sync import Flat, Sync, Terms, Verdict

log = logging.getLogger(__name__)


_ROUNDING = 1e-6


class Server:
    """Applies each update as it comes, and bounds their staleness by whom it lets start one.

    An update's staleness is the number of others applied since its rank was given weights. None is
    ever dropped: when one more could make the oldest too stale, the faster ranks wait instead.
    """

    def __init__(
        self, weights: np.ndarray, worths: Sequence[float], bound: int, done: float, patches: int
    ) -> None:
        """`worths` are the steps that each rank's update is expected to bring, weighted as below.

        Every rank starts with `weights`, so `bound` must be at least the number of others.
        """
        self.weights, self.done, self.stalest = weights, done, 0
        self._worths, self._bound, self._goal = worths, bound, patches * (1 - _ROUNDING)
        self._promised = sum(worths)
        self._version, self._pause = 0, False
        self._working = dict.fromkeys(range(len(worths)), 0)  # the version that each was given
        self._waiting: deque[int] = deque()

    @property
    def verdict(self) -> Verdict:
        if self.done >= self._goal:
            return Verdict.EPOCH_OVER
        return Verdict(self._pause)

    @property
    def is_busy(self) -> bool:
        return bool(self._working)

    def update(self, rank: int, change: np.ndarray, steps: float, pause: bool) -> list[int]:
        """Gives the ranks that are now due the weights and the verdict.

        `change` and `steps` are already weighted by the rank's share of the data.
        """
        self.stalest = max(self.stalest, self._version - self._working.pop(rank))
        self.weights = self.weights + change  # a new array: the last may still be on its way
        self._version += 1
        self.done, self._promised = self.done + steps, self._promised - self._worths[rank]
        self._pause |= pause
        self._waiting.append(rank)
        due = []
        while self._waiting and (self.verdict or self._has_room()):
            due.append(self._waiting.popleft())
            if not self.verdict:
                self._working[due[-1]] = self._version
                self._promised += self._worths[due[-1]]
        return due

    def _has_room(self) -> bool:
        """For one more update: it is still needed, and could make none too stale."""
        if not self._working:
            return True
        behind = self._version - next(iter(self._working.values())) + len(self._working)
        return behind <= self._bound and self.done + self._promised < self._goal


_SHORTEST_NAP, _LONGEST_NAP = 1e-4, 2e-3  # seconds


class _Update(NamedTuple):
    change: np.ndarray
    steps: float
    pause: bool


class _Reply(NamedTuple):
    weights: np.ndarray
    done: float
    verdict: Verdict


class Asynchronous(Sync):
    """An epoch is over once the ranks between them have seen as much data as there is.

    So a fast rank goes round its shots more than once, and a slow one takes several epochs over
    its own.
    """

    def __init__(self, terms: Terms, weights: Any) -> None:
        super().__init__(terms, weights)
        terms.world.require_threads("parallel.sync=async")
        flat = Flat(weights)
        self._given = flat.ravel_on_host(weights)
        self._ravel, self._unravel = (spread(f, self.group) for f in (flat.ravel, flat.unravel))
        self._steps, self._worths = 0, terms.world.gather(terms.share * terms.every)
        self._post: _Post | None = None

    def begin(self) -> None:
        terms = self.terms
        if terms.world.is_root:
            bound = terms.settings.staleness * (terms.world.size - 1)
            server = Server(self._given, self._worths, bound, self.done, terms.patches)
            self._post = _Post(server, terms.world)
            self._post.start()

    def after_step(self, weights: Any, pause: bool) -> tuple[Any, Verdict]:
        terms = self.terms
        self._steps += 1
        if self._steps < terms.every and not pause:
            return weights, Verdict.GO_ON
        own = self._ravel(weights).block_until_ready()
        with terms.clock("synchronisation"):
            change = np.float32(terms.share) * (first_replica(own) - self._given)
            update, self._steps = _Update(change, terms.share * self._steps, pause), 0
            reply = self._post.ask(update) if self._post else terms.world.ask_root(update)
            if reply.verdict:  # updates may still be under way, and all ranks take up the last
                reply = terms.world.on_root(lambda: self._post.finish())  # type: ignore[union-attr]
            self._given, self.done = reply.weights, reply.done
            return self._unravel(replicate(self._given, self.group)), reply.verdict


class _Post(threading.Thread):
    """Carries the server's messages for one stretch: by MPI, and for its own rank by queues."""

    def __init__(self, server: Server, world: World) -> None:
        super().__init__(name="frnn parameter server", daemon=True)
        self._server, self._counter = server, world.open_counter()
        self._updates: queue.SimpleQueue[_Update] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[_Reply | Exception] = queue.SimpleQueue()

    def ask(self, update: _Update) -> _Reply:
        self._updates.put(update)
        if isinstance(reply := self._replies.get(), Exception):
            raise reply
        return reply

    def finish(self) -> _Reply:
        self.join()
        if not self._replies.empty():
            raise self._replies.get()  # type: ignore[misc]
        log.debug("the stalest update was %d behind", self._server.stalest)
        return self._reply()

    def run(self) -> None:
        try:
            last = time.perf_counter()
            while self._server.is_busy or self._counter.is_busy:
                arrived = self._counter.collect()
                # MPI would spin as it waits, and take this rank's core from its training.
                nap = min(max((time.perf_counter() - last) / 20, _SHORTEST_NAP), _LONGEST_NAP)
                with contextlib.suppress(queue.Empty):
                    arrived.append((0, self._updates.get(timeout=0 if arrived else nap)))
                for rank, update in arrived:
                    self._serve(rank, update)
                    last = time.perf_counter()
        except Exception as error:
            self._replies.put(error)

    def _serve(self, rank: int, update: _Update) -> None:
        for due in self._server.update(rank, *update):
            if due:
                self._counter.answer(due, self._reply())
            else:
                self._replies.put(self._reply())

    def _reply(self) -> _Reply:
        return _Reply(self._server.weights, self._server.done, self._server.verdict)
