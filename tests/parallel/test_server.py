import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from frnn.train.parallel.asynchronous import Server
from frnn.train.parallel.sync import Status


def simulate(paces, staleness, updates):
    """Ranks whose updates take `paces`. Gives the server, the time, and each change's staleness."""
    ranks = len(paces)
    server = Server(np.zeros(ranks), [1 / ranks] * ranks, staleness * (ranks - 1), 0, updates)
    ends, given_at, behind, now = dict(enumerate(paces)), [0] * ranks, [], 0
    while ends:
        rank = min(ends, key=ends.get)
        now = ends.pop(rank)
        behind.append(len(behind) - given_at[rank])
        for due in server.apply(rank, np.eye(ranks)[rank], 1 / ranks, pause=False):
            if not server.status:
                ends[due], given_at[due] = now + paces[due], len(behind)
    return server, now, behind


@given(st.lists(st.floats(1, 100), min_size=2, max_size=6), st.integers(1, 5))
def test_no_change_is_lost_or_too_stale_and_nobody_waits_for_ever(paces, staleness):
    server, _, behind = simulate(paces, staleness, updates=30)
    assert server.status == Status.EPOCH_OVER
    assert not server.is_busy
    assert server.weights.sum() == len(behind)
    assert len(behind) == 30 * len(paces)
    assert max(behind) == server.stalest <= staleness * (len(paces) - 1)


def test_a_slow_rank_holds_nobody_up_until_it_reaches_the_bound():
    _, free, _ = simulate([1, 1, 1, 5], staleness=8, updates=100)
    assert free <= 400 / 3.2 + 5  # all four at their own pace, and the slow one's last step
    server, bound, _ = simulate([1, 1, 1, 50], staleness=2, updates=100)
    assert bound > 2000
    assert server.weights[3] >= 400 // 7


def test_one_rank_s_pause_reaches_each_of_the_others_with_its_next_update():
    server = Server(np.zeros(1), expected=[1, 1, 1], bound=9, done=0, updates=99)
    assert (server.apply(1, np.ones(1), 1, pause=False), server.status) == ([1], Status.CONTINUE)
    assert (server.apply(2, np.ones(1), 1, pause=True), server.status) == ([2], Status.PAUSE)
    assert [server.apply(rank, np.ones(1), 1, pause=False) for rank in (0, 1)] == [[0], [1]]
    assert (server.is_busy, server.weights.item()) == (False, 4)
