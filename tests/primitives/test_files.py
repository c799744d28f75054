import errno
import itertools
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

import frnn
from frnn.primitives import hdf5
from frnn.primitives.files import atomic, decode, write_text
from frnn.primitives.scratch import zeros
from frnn.primitives.tables import write_table
from tests import synthetic
from tests.primitives.full_disk import full_disk

# An error that HDF5 or Arrow meets in a finaliser is printed with a traceback.
pytestmark = pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")

FORMAT = hdf5.Format("test file", version=1)
NUMBERS = np.random.default_rng(0).normal(size=(2000, 3))


def write_arrays(path):
    with FORMAT.create(path) as file:
        hdf5.write_arrays(file.create_group("weights"), {"a": NUMBERS, "b": NUMBERS.T, "c": 1})


WRITERS = {
    "store.h5": lambda path: frnn.make_store(path.parents[1] / "shots.csv", path),
    "arrays.h5": write_arrays,
    "table.csv": lambda path: write_table(path, pd.DataFrame(NUMBERS).add_prefix("s")),
    "table.parquet": lambda path: write_table(path, pd.DataFrame(NUMBERS).add_prefix("s")),
    "text.json": lambda path: write_text(path, "0" * 20_000),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_full_disk_names_the_file_and_leaves_the_earlier_one(tmp_path, name):
    """The disk fills at the first byte, midway, and at the last, which is written on closing."""
    synthetic.table(4).to_csv(tmp_path / "shots.csv", index=False)
    path = tmp_path / "out" / name
    WRITERS[name](path)
    earlier = path.read_bytes()
    for size in np.linspace(0, len(earlier) - 1, 4).astype(int):
        with full_disk(size), pytest.raises(OSError, match="File too large") as raised:
            WRITERS[name](path)
        assert raised.value.filename == str(path)
        assert list(path.parent.iterdir()) == [path]
        assert path.read_bytes() == earlier


def test_a_full_disk_is_one_line_and_exit_status_1(tmp_path, shots_csv, command):
    with full_disk(10_000):
        status, _, errors = command("preprocess", shots_csv, "--out", tmp_path / "s.h5")
    assert (status, errors) == (1, f"error: [Errno 27] File too large: '{tmp_path / 's.h5'}'\n")


def test_a_disk_too_full_for_a_new_file_is_not_bad_input(tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOSPC, "")

    monkeypatch.setattr(Path, "touch", refuse)
    with pytest.raises(OSError, match=r"No space left on device: .*a\.json"):
        write_text(tmp_path / "a.json", "")


def test_a_full_disk_is_reported_though_the_writer_fails_again_in_cleaning_up(tmp_path):
    figure = Figure()
    figure.subplots().plot(NUMBERS)
    path = tmp_path / "plot.pdf"
    with full_disk(0), pytest.raises(OSError, match=r"plot\.pdf"), atomic(path) as scratch:
        figure.savefig(scratch, format="pdf")


def test_scratch_space_is_refused_before_it_is_used(tmp_path):
    with full_disk(1000), pytest.raises(OSError, match="File too large for") as raised:
        zeros((1000,), np.float32, tmp_path)
    assert raised.value.filename == str(tmp_path)


def test_a_large_file_stops_at_a_full_disk_and_reads_back_until_then(tmp_path):
    written = []

    def write():
        with FORMAT.create(tmp_path / "large.h5") as file:
            for index in file.interruptible(range(100)):
                hdf5.write_arrays(file, {str(index): NUMBERS + index})
                written.append(file[str(index)][...] - index)

    with full_disk(int(2.5 * NUMBERS.nbytes)), pytest.raises(OSError, match=r"large\.h5"):
        write()
    assert len(written) in (2, 3)
    np.testing.assert_allclose(written[-1], NUMBERS)


@pytest.mark.parametrize("from_the_end", [1, 4, 12])
def test_ctrl_c_within_hdf5_waits_until_that_has_returned(tmp_path, monkeypatch, from_the_end):
    write, calls, last = hdf5._Disk.write, itertools.count(), None

    def interrupted(disk, data):
        if next(calls) == last:
            signal.raise_signal(signal.SIGINT)
        return write(disk, data)

    monkeypatch.setattr(hdf5._Disk, "write", interrupted)
    write_arrays(tmp_path / "whole.h5")
    calls, last = itertools.count(), next(calls) - from_the_end
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            write_arrays(tmp_path / "cut.h5")
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert [path.name for path in tmp_path.iterdir()] == ["whole.h5"]


CELLS = st.sampled_from(["shot", "t [µs]", "T [°C]", "Größe", "€", "30421", "-1", "1.2e+06"])
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@given(st.lists(CELLS, min_size=1), st.sampled_from(",;\t \n"))
def test_short_texts_are_decoded_exactly(cells, delimiter):
    text = delimiter.join(cells) + "\n"
    assert [decode(text.encode(encoding)) for encoding in ENCODINGS] == [text] * len(ENCODINGS)


def test_utf_8_is_preferred_and_text_in_another_code_page_keeps_its_ascii():
    assert decode("IP\tβ_N\n7\t-1\n".encode()) == "IP\tβ_N\n7\t-1\n"
    assert decode("# 電流、密度\nseed: 1\n".encode("shift_jis")).endswith("\nseed: 1\n")
