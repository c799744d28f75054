import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from frnn.primitives.errors import InputError
from frnn.primitives.shot import Label, ShotId
from frnn.sources.recognise import open_memory
from frnn.sources.source import ReadOptions

NAN = np.nan
COLUMNS = {
    "shot": np.array([1, 1, 2, 2, 2]),
    "time": np.array([0.25, 0.5, 0.25, 0.5, 0.75]),
    "time_until_disrupt": np.array([0.25, 0, NAN, NAN, NAN]),
    "ip": np.array([1, 2, 3, NAN, 5]),
    "te": np.arange(10.0).reshape(5, 2),
}


def structured():
    array = np.empty(5, [(name, a.dtype, a.shape[1:]) for name, a in COLUMNS.items()])
    for name, column in COLUMNS.items():
        array[name] = column
    return array[::-1]


def by_shot():
    def shot(rows, end):
        return {name: COLUMNS[name][rows] for name in ("time", "ip", "te")} | {"t_disrupt": end}

    return {2: shot(slice(2, 5), None), np.int64(1): shot(slice(2), 0.5)}


def along_rows():
    xr = pytest.importorskip("xarray")
    data = {name: (("idx", "rho")[: a.ndim], a) for name, a in COLUMNS.items()}
    return xr.Dataset(data, {"rho": [0.0, 0.8]}).set_coords(["shot", "time"])


def gridded():
    return along_rows().set_index(idx=["shot", "time"]).unstack()


FORMS = {
    "columns": lambda: COLUMNS,
    "masked": lambda: COLUMNS | {"ip": np.ma.masked_equal([1, 2, 3, 9, 5], 9)},
    "structured": structured,
    "by shot": by_shot,
    "frame": lambda: pd.DataFrame({name: list(column) for name, column in COLUMNS.items()}),
    "dataset of rows": along_rows,
    "stacked dataset": lambda: along_rows().set_index(idx=["shot", "time"]),
    "dataset of shots and times": gridded,
    "dataset with a time of disruption": lambda: (
        gridded().drop_vars("time_until_disrupt").assign(t_disrupt=("shot", [0.5, -1]))
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_shots(form):
    source = open_memory(FORMS[form](), ReadOptions(machine="mast"))
    assert list(source.shots) == [ShotId("mast", 1), ShotId("mast", 2)]
    for shot, label in zip(source.shots, [Label(0.5), Label()], strict=True):
        raw, rows = source.read(shot), COLUMNS["shot"] == shot.number
        assert (raw.label, list(raw.series)) == (label, ["ip", "te"])
        for name, series in raw.series.items():
            np.testing.assert_array_equal(series.time, COLUMNS["time"][rows])
            np.testing.assert_array_equal(series.values, COLUMNS[name][rows])


def test_a_dataset_keeps_its_units_and_radii_and_offers_no_constant_of_a_shot():
    dataset = gridded().assign(duration=("shot", [0.5, 0.75]))
    dataset.te.attrs["units"] = "eV"
    dataset = dataset.assign_coords(time=("time", [250, 500, 750], {"units": "ms"}))
    source = open_memory(dataset.drop_vars("time_until_disrupt"), ReadOptions())
    raw = source.read(source.shots[0])
    te = raw.series["te"]
    assert (te.unit, te.coordinates.tolist(), te.time.tolist()) == ("eV", [0, 0.8], [0.25, 0.5])
    assert (raw.label, list(raw.series)) == (None, ["ip", "te"])
    assert "'duration'" in source.notes[-1]


def test_keys_may_name_the_machine():
    shot = by_shot()[1]
    source = open_memory({("jet", 1): shot, ShotId("d3d", 1): shot}, ReadOptions())
    assert list(source.shots) == [("d3d", 1), ("jet", 1)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([1, 2], "from a list"),
        (np.zeros((3, 3)), "named columns"),
        ({}, "no array 'time'"),
        (COLUMNS | {"ip": [1, 2]}, "'ip' has 2 rows, where 'time' has 5"),
        (COLUMNS | {"te": np.zeros((5, 2, 2))}, r"'te' should be numbers of shape"),
        (COLUMNS | {"te": [[1], [1, 2]]}, "not an array of one shape"),
        ({"first": by_shot()[1]}, "shot first.*not a number"),
        ({1: by_shot()[1], 2: 5}, "shot 2: should have named columns"),
    ],
)
def test_what_cannot_be_read_is_explained(data, message):
    with pytest.raises(InputError, match=message):
        open_memory(data, ReadOptions())


def test_arrays_need_no_xarray():
    script = (
        "import sys; from frnn.sources.recognise import ReadOptions, open_memory;"
        "open_memory({'shot': 1, 'time': [0.1]}, ReadOptions()); sys.exit('xarray' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
