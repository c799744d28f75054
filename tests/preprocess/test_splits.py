from dataclasses import replace

import numpy as np
import pytest

from frnn.preprocess.splits import SplitSettings, left_out_shots, split_shots
from frnn.preprocess.store import Entry
from frnn.primitives.errors import InputError
from frnn.primitives.shot import Label, ShotId


def entries(count=200, machine="jet", date=lambda number: ""):
    labels = [Label(), Label(1.0)]
    blank = Entry(None, None, "", 0, 9, "", recording=0, cadence=None, on_grid=False)
    return [
        replace(blank, id=ShotId(machine, n), label=labels[n % 2], date=date(n))
        for n in range(count)
    ]


def numbers(shots, seed=0, **settings):
    splits = split_shots(shots, SplitSettings(**settings), seed)
    return {name: [entry.id.number for entry in members] for name, members in splits.items()}


def test_splits_share_out_all_shots_and_keep_neighbours_together():
    splits = numbers(entries(), validation=0.25, test=0.1)
    assert [len(members) for members in splits.values()] == [130, 50, 20]
    blocks = [{number // 10 for number in members} for members in splits.values()]
    assert sorted(block for some in blocks for block in some) == list(range(20))


def test_only_the_seed_decides_and_never_the_labels():
    flipped = [replace(e, label=Label(1.0 if e.id.number % 3 else None)) for e in entries()]
    assert numbers(entries(), seed=1) == numbers(flipped, seed=1) != numbers(entries(), seed=2)
    own_seed = SplitSettings(seed=1)
    assert split_shots(entries(), own_seed, 5) == split_shots(entries(), own_seed, 6)


def test_cross_fitting_keeps_the_test_shots_and_trains_on_all_others():
    usual, crossed = numbers(entries()), numbers(entries(), cross_fit=True)
    assert crossed == {"train": sorted(usual["train"] + usual["validation"]), "test": usual["test"]}


@pytest.mark.parametrize("members", [2, 3, 6, 7, 9, 12, 30])
def test_members_leave_out_equal_shares_of_whole_blocks_whatever_the_order(members):
    shots = [entry.id for entry in entries(1200)]
    left_out = left_out_shots(shots, members, 10)
    assert len(set(left_out.sum(axis=1))) == 1
    assert 0 < left_out.mean() <= 0.5
    assert np.ptp(left_out.mean(axis=0)) < 0.05
    np.testing.assert_array_equal(left_out, left_out[::10].repeat(10, axis=0))
    np.testing.assert_array_equal(left_out_shots(shots[::-1], members, 10), left_out[::-1])


def test_every_machine_appears_in_every_split():
    splits = split_shots(entries() + entries(40, "d3d"), SplitSettings(), 0)
    assert [sum(e.id.machine == "d3d" for e in some) for some in splits.values()] == [24, 8, 8]


def test_by_date_the_newest_shots_are_held_out():
    assert numbers(entries(), by="date")["test"] == list(range(160, 200))
    backwards = entries(date=lambda number: f"2020-01-{20 - number // 10:02d}")
    assert numbers(backwards, by="date")["test"] == list(range(40))


def test_the_test_share_may_be_zero_and_unlabelled_shots_go_nowhere():
    shots = [replace(e, label=None) if e.id.number < 20 else e for e in entries()]
    splits = numbers(shots, test=0)
    assert list(splits) == ["train", "validation"]
    assert sorted(splits["train"] + splits["validation"]) == list(range(20, 200))


def test_a_file_gives_the_splits(tmp_path):
    names = ["Train", "validation ", "test"]
    rows = "".join(f"{number};{names[number // 4]}\r\n" for number in range(12))
    (file := tmp_path / "splits.csv").write_text(f"Shot;Split\r\n{rows}")
    assert list(numbers(entries(), file=file).values()) == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
        [8, 9, 10, 11],
    ]


def test_a_fold_is_the_test_set_and_validation_comes_from_the_rest(tmp_path):
    rows = "".join(f"{number},{number // 40}\n" for number in range(200))
    (file := tmp_path / "folds.csv").write_text(f"shot,fold\n{rows}")
    splits = numbers(entries(), file=file, fold=1)
    assert splits["test"] == list(range(40, 80))
    assert (len(splits["train"]), len(splits["validation"])) == (120, 40)


@pytest.mark.parametrize(
    ("text", "fold", "cause"),
    [
        ("shot,fold\n1,0\n", None, "data.split.fold"),
        ("shot,fold\n1,0\n", 3, "no shot in fold 3"),
        ("shots,split\n1,test\n", None, "no column 'shot'"),
        ("shot,split\n1,tset\n", None, "line 2.*'tset'"),
        ("shot,split\n1.5,test\n", None, "whole number"),
        ("shot,split\n1,test\n1,train\n", None, "line 3.*both test and train"),
        ("shot,split\n999,test\n", None, "names none"),
    ],
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, text, fold, cause):
    (file := tmp_path / "splits.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        numbers(entries(), file=file, fold=fold)


def test_a_number_that_two_machines_have_needs_the_machine_named(tmp_path):
    (file := tmp_path / "splits.csv").write_text("shot,split\n1,test\n")
    with pytest.raises(InputError, match="machine column"):
        numbers(entries() + entries(machine="d3d"), file=file)


@pytest.mark.parametrize(("label", "cause"), [(Label(), "needs both classes"), (None, "labelled")])
def test_shots_that_cannot_be_judged_are_refused(label, cause):
    with pytest.raises(InputError, match=cause):
        numbers([replace(entry, label=label) for entry in entries()])


def test_across_machines_only_the_first_few_target_shots_are_trained_on():
    settings = SplitSettings(test_machine="d3d", few_shots=4)
    splits = split_shots(entries() + entries(40, "d3d"), settings, 0)
    of_d3d = {
        name: [e.id.number for e in some if e.id.machine == "d3d"] for name, some in splits.items()
    }
    assert of_d3d == {"train": [0, 1, 2, 3], "validation": [], "test": list(range(4, 40))}
    assert len(splits["test"]) == 36
    with pytest.raises(InputError, match="are of jet"):
        numbers(entries(), test_machine="d3d")
