import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from frnn.preprocess.batches import LONG_SHOT, MASKED, BatchLayout

LENGTHS = st.lists(st.integers(1, 40), min_size=1, max_size=30)
SIZE = st.integers(1, 5)


def taken(layout, worker, shuffle):
    """Give each batch row as its (shot, time step) pairs."""
    owner = {
        start + step: (shot, step)
        for shot, start in layout.starts(worker).items()
        for step in range(layout.lengths[shot])
    }
    indices = layout.indices(layout.schedule(worker, shuffle), 0, layout.patches)
    assert indices.shape == (layout.batch, layout.patches, layout.patch_length)
    return [[owner.get(index) for index in row] for row in indices.reshape(len(indices), -1)]


@given(LENGTHS, SIZE, SIZE, SIZE)
def test_every_step_is_taken_once_in_order_and_only_tails_are_masked(
    lengths, workers, batch, length
):
    layout = BatchLayout.assign(lengths, workers, batch, length)
    seen = []
    for worker in range(workers):
        for row in taken(layout, worker, [0, 1]):
            shots = [shot for shot, step in filter(None, row) if step == 0]
            whole = [(shot, step) for shot in shots for step in range(lengths[shot])]
            if whole and (skipped := row[0][1]):  # the shot that it began within comes last
                assert lengths[shots[-1]] >= LONG_SHOT * length
                cut = len(whole) - lengths[shots[-1]] + skipped
                whole = whole[cut:] + whole[:cut]
            assert row == whole + [None] * (len(row) - len(whole))
            seen += shots
        in_order = layout.indices(layout.schedule(worker), 0, layout.patches)
        assert layout.steps(worker) == np.sum(in_order != MASKED)
    assert sorted(seen) == list(range(len(lengths)))


@given(LENGTHS, SIZE, SIZE, SIZE, st.booleans())
def test_indices_are_the_same_a_few_patches_at_a_time(lengths, batch, length, few, whole):
    layout = BatchLayout.assign(lengths, 1, batch, length + whole * max(lengths), whole)
    schedule = layout.schedule(0, [3])
    parts = [layout.indices(schedule, first, few) for first in range(0, layout.patches, few)]
    joined = np.concatenate(parts, axis=1)
    np.testing.assert_array_equal(
        joined[:, : layout.patches], layout.indices(schedule, 0, layout.patches)
    )
    assert (joined[:, layout.patches :] == MASKED).all()


@given(LENGTHS, SIZE, SIZE)
def test_rows_end_within_one_shot_of_each_other(lengths, workers, batch):
    loads = [
        sum(span for _, span in row) for row in BatchLayout.assign(lengths, workers, batch, 4).rows
    ]
    assert max(loads) - min(loads) <= max(lengths)


@given(LENGTHS, SIZE, SIZE)
def test_many_workers_take_the_same_rows_as_one_with_their_joint_batch(lengths, workers, batch):
    many, one = (
        BatchLayout.assign(lengths, workers, batch, 4),
        BatchLayout.assign(lengths, 1, workers * batch, 4),
    )
    apart = [row for worker in range(workers) for row in taken(many, worker, [7])]
    assert sorted(map(str, apart)) == sorted(map(str, taken(one, 0, [7])))


def test_the_order_follows_the_seed_and_epoch():
    layout = BatchLayout.assign(range(1, 30), 1, 2, 8)
    assert taken(layout, 0, [0, 1]) == taken(layout, 0, [0, 1]) != taken(layout, 0, [0, 2])


def test_the_ends_of_long_shots_are_spread_over_the_epoch():
    layout = BatchLayout.assign([100] * 400, 1, 200, 4)
    ends = [at for row in taken(layout, 0, [0]) for at, (_, step) in enumerate(row) if step == 99]
    by_quarter, _ = np.histogram(ends, 4, (0, 200))
    assert (abs(by_quarter - 100) < 25).all()


def test_a_few_shots_are_spread_over_the_workers():
    layout = BatchLayout.assign([5] * 4, 4, 16, 8)
    assert [layout.steps(worker) for worker in range(4)] == [5] * 4


@given(LENGTHS, SIZE, SIZE)
def test_whole_shots_never_cross_a_patch(lengths, workers, batch):
    layout, seen = BatchLayout.assign(lengths, workers, batch, 40, whole=True), []
    for row in (row for worker in range(workers) for row in taken(layout, worker, [3])):
        for patch in (list(filter(None, row[at : at + 40])) for at in range(0, len(row), 40)):
            shots = [shot for shot, step in patch if step == 0]
            assert patch == [(shot, step) for shot in shots for step in range(lengths[shot])]
            assert len(shots) <= layout.largest_group
            seen += shots
    assert sorted(seen) == list(range(len(lengths)))
