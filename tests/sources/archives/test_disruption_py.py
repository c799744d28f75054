"""Files are written by xarray, as DisruptionPy writes them."""

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from frnn.primitives.errors import InputError
from frnn.primitives.shot import Label, ShotId
from frnn.sources.archives.recognise import open_archive
from frnn.sources.recognise import open_source
from frnn.sources.source import ReadOptions

CLEAN, DISRUPTIVE = 1150805013, 1150805012
TIME = np.float32([0.1, 0.12, 0.14, 0.16])
IP = np.float32([1e6, np.nan, 9e5, 8e5])
TE = np.arange(12.0).reshape(3, 4)


def shot(number):
    countdown = 0.17 - TIME if number == DISRUPTIVE else np.full(4, np.nan)
    return xr.Dataset(
        {
            "ip": ("idx", IP, {"units": "A", "validity": [0, 2e6]}),
            "time_until_disrupt": ("idx", countdown, {"units": "s"}),
            "te": (("rho", "idx"), TE, {"units": "keV"}),
            "commit_hash": ("idx", ["abc"] * 4),
        },
        {"shot": ("idx", [number] * 4), "time": ("idx", TIME), "rho": [0.0, 0.4, 1.0]},
        {"tokamak": "CMOD", "time": "2026-01-01T00:00:00"},
    )


def write(folder, container, engine="netcdf4"):
    shots = {str(number): shot(number) for number in (CLEAN, DISRUPTIVE)}
    path = folder / "output.h5"
    if container == "dataset":
        shuffled = xr.concat(shots.values(), "idx").isel(idx=[5, 0, 7, 2, 1, 6, 4, 3])
        shuffled.to_netcdf(path, engine=engine)
    elif container == "tree":
        xr.DataTree.from_dict(shots).to_netcdf(path, engine=engine)
    else:
        for number, dataset in shots.items():
            dataset.to_netcdf(folder / f"{number}.nc", engine=engine)
        return folder
    return path


@pytest.mark.parametrize("engine", ["netcdf4", "h5netcdf"])
@pytest.mark.parametrize("container", ["dataset", "folder", "tree"])
def test_every_container_gives_the_same_shots(tmp_path, container, engine):
    source = open_archive(write(tmp_path, container, engine), ReadOptions())
    assert source.shots == [ShotId("cmod", DISRUPTIVE), ShotId("cmod", CLEAN)]
    disruptive, clean = map(source.read, source.shots)
    assert (disruptive.label.disruption, clean.label) == (pytest.approx(0.17), Label())
    for raw in (disruptive, clean):
        assert {name: one.unit for name, one in raw.series.items()} == {"ip": "A", "te": "keV"}
        np.testing.assert_array_equal(raw.series["ip"].time, TIME)
        np.testing.assert_array_equal(raw.series["ip"].values, IP)
        np.testing.assert_array_equal(raw.series["te"].values, TE.T)
        assert raw.series["te"].coordinates.tolist() == [0, 0.4, 1]
    assert list(source.read(clean.id, {"ip"}).series) == ["ip"]
    assert source.read(disruptive.id, ()).label == disruptive.label


def test_without_the_countdown_shots_are_unlabelled(tmp_path):
    shot(CLEAN).drop_vars("time_until_disrupt").to_netcdf(tmp_path / "1.nc")
    source = open_archive(tmp_path, ReadOptions())
    assert source.read(source.shots[0]).label is None
    assert "unlabelled" in source.notes[0]


def test_a_truncated_file_in_a_folder_is_named_when_its_shot_is_read(tmp_path):
    cut = write(tmp_path, "folder") / f"{DISRUPTIVE}.nc"
    cut.write_bytes(cut.read_bytes()[:3000])
    source = open_archive(tmp_path, ReadOptions())
    assert source.read(ShotId("cmod", CLEAN)).label == Label()
    with pytest.raises(InputError, match=cut.name):
        source.read(ShotId("cmod", DISRUPTIVE))


def test_a_folder_in_milliseconds_is_questioned_and_then_converted(tmp_path):
    dataset = shot(CLEAN)
    dataset.assign_coords(time=("idx", [100.0, 120, 140, 160])).to_netcdf(tmp_path / "1.nc")
    with pytest.raises(InputError, match="may be in milliseconds"):
        open_archive(tmp_path, ReadOptions())
    raw = open_archive(tmp_path, ReadOptions(time_unit="ms")).read(ShotId("cmod", CLEAN))
    assert raw.series["ip"].time.tolist() == [0.1, 0.12, 0.14, 0.16]


def test_the_old_pandas_files_are_refused_with_advice(tmp_path):
    with h5py.File(tmp_path / "old.h5", "w") as file:
        file.create_group(f"df_{CLEAN}").attrs["pandas_type"] = np.bytes_("frame_table")
    with pytest.raises(InputError, match=r"pickles.*to_parquet"):
        open_archive(tmp_path / "old.h5", ReadOptions())


def test_real_shots_as_netcdf_equal_their_csv(tmp_path, real_data):
    csv, options = real_data / "cmod/random100.csv", ReadOptions(machine="cmod")
    frame = pd.read_csv(csv).rename_axis("idx")
    frame.to_xarray().set_coords(["shot", "time"]).to_netcdf(tmp_path / "a.nc")
    table, dataset = open_source(csv, options), open_archive(tmp_path / "a.nc", options)
    assert dataset.shots == table.shots
    for ours, theirs in zip(
        map(dataset.read, table.shots), map(table.read, table.shots), strict=True
    ):
        assert ours.label.disruption == pytest.approx(theirs.label.disruption)
        assert set(ours.series) == set(theirs.series)
        np.testing.assert_allclose(ours.series["n_e"].values, theirs.series["n_e"].values)
