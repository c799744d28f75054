import json
import pickle
import shutil
import sys

import numpy as np
import pytest
import xarray as xr

from frnn.primitives.errors import InputError
from frnn.primitives.shot import ShotId
from frnn.sources.archives.recognise import open_archive
from frnn.sources.source import ReadOptions
from tests.sources.archives import mast_files

SHOT = ShotId("mast", 30420)
SUMMARY = {"summary": mast_files.groups()["summary"]}


def write(folder, groups, container="zarr3", shot=30420):
    suffix = "nc" if container == "netcdf" else "zarr"
    return mast_files.write(folder / f"{shot}.{suffix}", groups, container)


@pytest.mark.parametrize("container", ["zarr2", "zarr3", "netcdf"])
def test_scalars_and_profiles_are_read_with_units_and_positions(tmp_path, container):
    source = open_archive(write(tmp_path, mast_files.groups(), container), ReadOptions())
    raw = pickle.loads(pickle.dumps(source)).read(SHOT)
    assert (source.shots, source.per_shot, raw.label) == ([SHOT], True, None)
    ip, profile = raw.series["summary/ip"], raw.series["thomson_scattering/t_e"]
    np.testing.assert_array_equal(ip.time, mast_files.TIME)
    np.testing.assert_array_equal(ip.values, mast_files.current())
    np.testing.assert_array_equal(profile.values, mast_files.TEMPERATURE.T)
    np.testing.assert_array_equal(profile.coordinates, mast_files.RADII)
    assert (ip.unit, profile.unit, len(raw.series)) == ("A", "eV", 15)
    assert list(source.read(SHOT, {"equilibrium/li"}).series) == ["equilibrium/li"]
    assert source.read(SHOT, ()).series == {}


@pytest.mark.parametrize("container", ["zarr2", "zarr3", "netcdf"])
def test_fill_values_packing_and_milliseconds_are_decoded_as_xarray_wrote_them(tmp_path, container):
    values = [1.5, np.nan, 3.0]
    group = xr.Dataset(
        {"packed": ("time", values), "filled": ("time", values)},
        {"time": ("time", [10.0, 20.0, 30.0], {"units": "ms"})},
    )
    group.packed.encoding = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 1, "_FillValue": -9}
    group.filled.encoding = {"_FillValue": -999.0}
    raw = open_archive(write(tmp_path, {"magnetics": group}, container), ReadOptions()).read(SHOT)
    for name in ("magnetics/packed", "magnetics/filled"):
        np.testing.assert_array_equal(raw.series[name].values, values)
        np.testing.assert_array_equal(raw.series[name].time, [0.01, 0.02, 0.03])


def test_fast_signals_and_arrays_of_probes_come_only_when_named(tmp_path):
    magnetics = xr.Dataset(
        {
            "mirnov": ("time_mirnov", np.ones(500)),
            "loops": (("channel", "time"), np.ones((2, 3))),
            "flux": (("z", "channel", "time"), np.ones((4, 2, 3))),
        },
        {"time_mirnov": np.arange(500) * 2e-6, "time": [0, 0.1, 0.2], "channel": ["a", "b"]},
    )
    source = open_archive(
        write(tmp_path, SUMMARY | {"magnetics": magnetics}, "netcdf"), ReadOptions()
    )
    assert all(name.startswith("summary/") for name in source.read(SHOT).series)
    assert all(name in " ".join(source.notes) for name in ("magnetics/mirnov", "magnetics/loops"))
    named = source.read(SHOT, {"magnetics/mirnov", "magnetics/loops", "magnetics/flux"}).series
    assert [one.values.shape for one in named.values()] == [(3, 2), (500,)]


def test_a_damaged_chunk_is_named_and_spoils_only_its_own_signal(tmp_path):
    store = write(tmp_path, SUMMARY)
    chunk = store / "summary/ip/c/1"
    chunk.write_bytes(chunk.read_bytes()[:20])
    source = open_archive(store, ReadOptions())
    assert source.read(SHOT, {"summary/power_nbi"}).series
    with pytest.raises(InputError, match=r"30420\.zarr: cannot be read"):
        source.read(SHOT)


def test_an_array_that_only_the_consolidated_metadata_lists_is_absent(tmp_path):
    store = write(tmp_path, SUMMARY, "zarr2")
    shutil.rmtree(store / "summary/power_nbi")
    assert len(open_archive(store, ReadOptions()).read(SHOT).series) == 2


def test_a_pickled_array_is_never_loaded(tmp_path):
    store = write(tmp_path, SUMMARY, "zarr2")
    metadata = store / "summary/ip/.zarray"
    codecs = {"compressor": {"id": "pickle"}}
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | codecs))
    (store / "summary/ip/0").write_bytes(pickle.dumps(np.ones(128)))
    with pytest.raises(InputError, match=r"cannot be read: .*pickle"):
        open_archive(store, ReadOptions()).read(SHOT)


def test_without_zarr_the_message_says_what_to_install(tmp_path, monkeypatch):
    store = write(tmp_path, SUMMARY)
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(InputError, match=r'pip install "/.*\[formats\]"'):
        open_archive(store, ReadOptions()).read(SHOT)


def test_a_real_shot_matches_xarray(real_data):
    store = real_data / "fair-mast/30421.zarr"
    raw = open_archive(store.parent, ReadOptions()).read(ShotId("mast", 30421))
    for group in ("summary", "thomson_scattering"):
        for name, array in xr.open_zarr(store / group, chunks=None).items():
            series = raw.series[f"{group}/{name}"]
            np.testing.assert_array_equal(series.values, array.transpose("time", ...))
            np.testing.assert_array_equal(series.time, array.time)
            assert series.unit == array.units
