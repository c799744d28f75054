import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from frnn.preprocess.batches import LONG_SHOT, MASKED, BatchLayout

LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=30)
SIZE = st.integers(1, 5)


def played(lanes, worker, shuffle):
    """Each lane as the (shot, step) pairs that it plays."""
    owner = {
        start + step: (shot, step)
        for shot, start in lanes.starts(worker).items()
        for step in range(lanes.lengths[shot])
    }
    rows = lanes.rows(lanes.playlist(worker, shuffle))
    assert rows.shape == (lanes.batch, lanes.patches, lanes.patch_length)
    return [[owner.get(row) for row in lane] for lane in rows.reshape(len(rows), -1)]


@given(LENGTHS, SIZE, SIZE, SIZE)
def test_every_step_is_played_once_in_order_and_only_tails_are_masked(
    lengths, workers, batch, length
):
    lanes = BatchLayout.pack(lengths, workers, batch, length)
    seen = []
    for worker in range(workers):
        for lane in played(lanes, worker, [0, 1]):
            shots = [shot for shot, step in filter(None, lane) if step == 0]
            whole = [(shot, step) for shot in shots for step in range(lengths[shot])]
            if whole and (skipped := lane[0][1]):  # the shot that it began within comes last
                assert lengths[shots[-1]] >= LONG_SHOT * length
                cut = len(whole) - lengths[shots[-1]] + skipped
                whole = whole[cut:] + whole[:cut]
            assert lane == whole + [None] * (len(lane) - len(whole))
            seen += shots
        assert lanes.steps(worker) == np.sum(lanes.rows(lanes.playlist(worker)) != MASKED)
    assert sorted(seen) == list(range(len(lengths)))


@given(LENGTHS, SIZE, SIZE, SIZE, st.booleans())
def test_rows_are_the_same_a_few_patches_at_a_time(lengths, batch, length, few, whole):
    lanes = BatchLayout.pack(lengths, 1, batch, length + whole * max(lengths), whole)
    playlist = lanes.playlist(0, [3])
    parts = [lanes.rows(playlist, first, few) for first in range(0, lanes.patches, few)]
    joined = np.concatenate(parts, axis=1)
    np.testing.assert_array_equal(joined[:, : lanes.patches], lanes.rows(playlist))
    assert (joined[:, lanes.patches :] == MASKED).all()


@given(LENGTHS, SIZE, SIZE)
def test_lanes_end_within_one_shot_of_each_other(lengths, workers, batch):
    loads = [
        sum(span for _, span in lane)
        for lane in BatchLayout.pack(lengths, workers, batch, 4).tracks
    ]
    assert max(loads) - min(loads) <= max(lengths)


@given(LENGTHS, SIZE, SIZE)
def test_many_workers_play_the_same_lanes_as_one_with_their_joint_batch(lengths, workers, batch):
    many, one = (
        BatchLayout.pack(lengths, workers, batch, 4),
        BatchLayout.pack(lengths, 1, workers * batch, 4),
    )
    apart = [lane for worker in range(workers) for lane in played(many, worker, [7])]
    assert sorted(map(str, apart)) == sorted(map(str, played(one, 0, [7])))


def test_the_order_follows_the_seed_and_epoch():
    lanes = BatchLayout.pack(range(1, 30), 1, 2, 8)
    assert played(lanes, 0, [0, 1]) == played(lanes, 0, [0, 1]) != played(lanes, 0, [0, 2])


def test_the_ends_of_long_shots_are_spread_over_the_epoch():
    lanes = BatchLayout.pack([100] * 400, 1, 200, 4)
    ends = [at for lane in played(lanes, 0, [0]) for at, (_, step) in enumerate(lane) if step == 99]
    by_quarter, _ = np.histogram(ends, 4, (0, 200))
    assert (abs(by_quarter - 100) < 25).all()


def test_a_few_shots_are_spread_over_the_workers():
    lanes = BatchLayout.pack([5] * 4, 4, 16, 8)
    assert [lanes.steps(worker) for worker in range(4)] == [5] * 4


@given(LENGTHS, SIZE, SIZE)
def test_whole_shots_never_cross_a_patch(lengths, workers, batch):
    lanes, seen = BatchLayout.pack(lengths, workers, batch, 40, whole=True), []
    for lane in (lane for worker in range(workers) for lane in played(lanes, worker, [3])):
        for patch in (list(filter(None, lane[at : at + 40])) for at in range(0, len(lane), 40)):
            shots = [shot for shot, step in patch if step == 0]
            assert patch == [(shot, step) for shot in shots for step in range(lengths[shot])]
            assert len(shots) <= lanes.most_in_a_track
            seen += shots
    assert sorted(seen) == list(range(len(lengths)))
