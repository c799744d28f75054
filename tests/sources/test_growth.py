"""Reading takes work in proportion to the columns, signals, files and shots."""

import sys

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from frnn.sources.recognise import open_memory, open_source
from frnn.sources.source import ReadOptions

TIME = np.array([0.1, 0.11, 0.12])


def work(call):
    """The calls that frnn's code makes, and the items of what it searches and returns."""
    total = 0

    def count(frame, event, value):
        nonlocal total
        if not frame.f_globals.get("__name__", "").startswith("frnn."):
            return
        total += 1
        if event == "c_call" and value.__name__ in ("index", "count", "remove"):
            total += len(value.__self__)
        elif event == "return" and isinstance(value, list | np.ndarray):
            total += len(value) if isinstance(value, list) else value.size

    sys.setprofile(count)
    try:
        call()
    finally:
        sys.setprofile(None)
    return total


def frame(signals=1, shots=1):
    columns = {"shot": np.repeat(range(1, shots + 1), 3), "time": np.tile(TIME, shots)}
    return pd.DataFrame(columns | {f"s{k:03}": 1.0 for k in range(signals)})


def dataset(table):
    return table.rename_axis("idx").to_xarray()


def csv(folder, table):
    table.to_csv(folder / "shots.csv", index=False)
    return folder / "shots.csv"


def table_files(folder, size):
    for shot, rows in frame(shots=size).groupby("shot"):
        rows.to_csv(folder / f"{shot}.csv", index=False)
    return folder


def signal_files(folder, size):
    (folder / "7").mkdir()
    for k in range(size):
        np.savetxt(folder / f"7/s{k:03}.txt", np.c_[TIME, TIME])
    return folder


def labelled_shots(folder, size):
    (folder / "labels.txt").write_text("".join(f"{shot + 1} -1\n" for shot in range(size)))
    return frame(shots=size)


def netcdf_folder(folder, table):
    dataset(table).to_netcdf(folder / "output.nc")
    return folder


def netcdf_groups(folder, size):
    groups = {str(shot): dataset(rows) for shot, rows in frame(shots=size).groupby("shot")}
    xr.DataTree.from_dict(groups).to_netcdf(folder / "output.nc")
    return folder / "output.nc"


def jddb_tags(folder, size):
    with h5py.File(folder / "7.hdf5", "w") as file:
        for k in range(size):
            tag = file.create_dataset(f"data/s{k:03}", data=TIME)
            tag.attrs.update(SampleRate=100, StartTime=0)
    return folder / "7.hdf5"


SOURCES = {
    "columns of a frame": lambda _, size: frame(size),
    "columns of a CSV file": lambda folder, size: csv(folder, frame(size)),
    "arrays": lambda _, size: dict(frame(size)),
    "shots of arrays": lambda _, size: {shot: dict(frame()) for shot in range(size)},
    "variables of a dataset": lambda _, size: dataset(frame(size)),
    "tables in a folder": table_files,
    "signal files": signal_files,
    "labelled shots": labelled_shots,
    "variables in netCDF": lambda folder, size: netcdf_folder(folder, frame(size)),
    "shots of a netCDF table": lambda folder, size: netcdf_folder(folder, frame(shots=size)),
    "shots in netCDF groups": netcdf_groups,
    "JDDB tags": jddb_tags,
}


@pytest.mark.parametrize("name", SOURCES)
def test_work_grows_no_faster_than_the_source(tmp_path, name):
    def work_at(size):
        folder = tmp_path / f"size {size}"
        folder.mkdir()
        data = SOURCES[name](folder, size)
        options = ReadOptions(labels=list(folder.glob("labels.txt")))

        def read_all():
            source = (open_source if isinstance(data, type(folder)) else open_memory)(data, options)
            assert all(source.read(shot).series for shot in source.shots)

        return work(read_all)

    work_at(1)  # fills the caches
    small, middle, large = map(work_at, (3, 6, 9))
    # Linear work adds the same at both steps. A term in size squared adds 18 times its factor,
    # and finding a shot by bisection adds a few calls.
    assert (large - middle) - (middle - small) < 18
