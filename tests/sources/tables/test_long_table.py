import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from frnn.primitives.errors import InputError
from frnn.primitives.shot import Label, ShotId
from frnn.sources.recognise import open_source
from frnn.sources.source import Columns, ReadOptions
from frnn.sources.tables.long_table import open_frame

NAN = np.nan


def table(**columns):
    return pd.DataFrame({"shot": 7, "time": [0.1, 0.2, 0.3], "ip": [1.0, 2.0, 3.0]} | columns)


def source(frame, **options):
    return open_frame(frame, ReadOptions(**options))


def shot(frame, **options):
    opened = source(frame, **options)
    return opened.read(opened.shots[0])


def notes(frame, **options):
    return " ".join(source(frame, **options).notes)


def test_one_number_on_two_machines_is_two_shots():
    jet = table(machine="jet", time_until_disrupt=[0.3, 0.2, 0.1])
    opened = source(pd.concat([jet, table(machine="d3d", time_until_disrupt=NAN)]))
    assert opened.shots == [ShotId("d3d", 7), ShotId("jet", 7)]
    assert [opened.read(each).label for each in opened.shots] == [Label(), Label(0.4)]


def test_spellings_of_a_machine_do_not_split_a_shot():
    assert source(table(machine=["cmod", "C-Mod", " CMOD."])).shots == [ShotId("C-Mod", 7)]


def test_the_machine_option_serves_only_where_the_table_names_none():
    assert shot(table(), machine="mast").id.machine == "mast"
    assert shot(table(machine="jet"), machine="mast").id.machine == "jet"
    with pytest.raises(InputError, match=r"row 1: .*machine=NAME"):
        source(table(machine=["jet", None, "jet"]))


ROWS = st.tuples(
    st.sampled_from([3, 1150805012]),
    st.sampled_from([40.0, 40.001, 40.002]),
    st.sampled_from([NAN, np.inf, -np.inf, 0.1, 0.2, 0.7, 1e20]),
)


@given(st.lists(ROWS, min_size=1, max_size=12), st.data())
def test_order_and_repetition_of_rows_change_nothing(rows, data):
    jumbled = data.draw(st.permutations(rows + data.draw(st.lists(st.sampled_from(rows)))))
    a, b = (source(pd.DataFrame(r, columns=["shot", "time", "ip"])) for r in (rows, jumbled))
    assert [each.number for each in b.shots] == sorted({row[0] for row in rows})
    for each in a.shots:
        clean, other = a.read(each).series["ip"], b.read(each).series["ip"]
        assert other.time.tolist() == sorted({t for number, t, _ in rows if number == each.number})
        assert_array_equal(clean.values, other.values)


def test_rows_that_disagree_give_the_midpoint_and_are_counted():
    frame = table(time=[0.1, 0.1, 0.1, 0.2, 0.2], ip=[1, 5, 2, NAN, 8])
    assert shot(frame).series["ip"].values.tolist() == [3, 8]
    assert "Merged 3 rows" in notes(frame)
    assert "At 1 time the repeated rows disagreed" in notes(frame)
    assert "disagreed" not in notes(pd.concat([table(), table()]))


def test_no_label_column_means_unlabelled():
    assert shot(table()).label is None
    assert "mean 'time_to_disrupt'? Set columns.label" in notes(table(time_to_disrupt=0.1))


def test_float32_rounding_and_gaps_leave_the_disruption_time():
    time = np.float32([900.1, 900.2, 900.3])
    frame = table(time=time, time_until_disrupt=np.float32([NAN, 0.05, -0.05]))
    assert shot(frame, time_unit="s").label.disruption == pytest.approx(900.25, abs=1e-4)


@pytest.mark.parametrize("countdown", [[0, 0, 1], [-1, -1, -1], [300, 200, 100], [0.3, 0.2, 0.105]])
def test_a_label_that_does_not_count_down_refuses_that_shot_alone(countdown):
    opened = source(pd.concat([table(time_until_disrupt=countdown), table(shot=8)]))
    with pytest.raises(InputError, match=r"shot 7: .* implies disruption times"):
        opened.read(opened.shots[0])
    assert opened.read(opened.shots[1]).label == Label()


def test_bookkeeping_and_text_are_never_signals():
    extras = {"Unnamed: 0": 1, "IDX": 2, "commit_hash": "1234e56", "Time Until Disrupt": NAN}
    frame = table(**extras, ttd=[0.3, 0.2, 0.1], operator="night shift", date=20240131)
    read = shot(frame, columns=Columns(label="TTD"))
    assert (list(read.series), read.label, read.date) == (["ip"], Label(0.4), "2024-01-31")
    assert "'operator'" in notes(frame)


def test_a_stray_word_among_numbers_is_an_error():
    with pytest.raises(InputError, match="row 2: column 'ip' holds 'lost'"):
        source(table(ip=[1.0, 2.0, "lost"]))


def test_infinities_constants_and_empty_columns_pass_through():
    series = shot(table(q=[np.inf, NAN, -np.inf], p_nbi=0, li=None, on=True)).series
    assert_array_equal(series["q"].values, [np.inf, NAN, -np.inf])
    assert [series[name].values[0] for name in ("p_nbi", "on")] == [0, 1]
    assert np.isnan(series["li"].values).all()


def test_columns_that_differ_in_case_are_one_signal_unless_they_disagree():
    joined = table(Wmhd=[1, NAN, 3], wmhd=[NAN, 2, 3])
    assert shot(joined).series["Wmhd"].values.tolist() == [1, 2, 3]
    assert "'Wmhd' and 'wmhd'" in notes(joined)
    with pytest.raises(InputError, match="row 2: columns 'ip' and 'IP'"):
        source(table(IP=[1, 2, 4]))
    with pytest.raises(InputError, match="two units"):
        source(table(**{"ip [kA]": [1, 2, 3]}))


def test_headers_give_units_and_wanted_names_are_casefolded():
    columns = {" SHOT ": 7, "Time (ms)": [9, 18], "time_until_disrupt [s]": [0.021, 0.012]}
    opened = source(pd.DataFrame(columns | {"Ip [kA]": 1, "ne (m^-3)": 2, "te[0]": 3, "te[1]": 4}))
    read = opened.read(opened.shots[0])
    units = {name: series.unit for name, series in read.series.items()}
    assert units == {"Ip": "kA", "ne": "m^-3", "te[0]": "", "te[1]": ""}
    assert read.series["Ip"].time.tolist() == [0.009, 0.018]
    assert read.label.disruption == pytest.approx(0.03)
    assert list(opened.read(opened.shots[0], {"ip"}).series) == ["Ip"]


def test_milliseconds_are_converted_when_declared_and_suspected_otherwise():
    frame = table(time=[100, 200, 300], time_until_disrupt=[300, 200, 100])
    assert shot(frame, time_unit="ms").label == Label(0.4)
    assert shot(frame, time_unit="s").label == Label(400)
    with pytest.raises(InputError, match=r"milliseconds.*shot 7.*time_unit=ms.*time_unit=s "):
        source(frame)
    with pytest.raises(InputError, match="contradicts time_unit=s"):
        source(frame.rename(columns={"time": "time [ms]"}), time_unit="s")


def test_a_unit_that_changes_between_shots_is_refused_unless_seconds_are_insisted_on():
    frame = pd.concat([table(), table(shot=8, time=[100, 200, 300])])
    for unit in (None, "ms"):
        with pytest.raises(InputError, match=r"change between shots: shot 7 .* shot 8"):
            source(frame, time_unit=unit)
    assert "change between shots" in notes(frame, time_unit="s")


def test_one_stray_time_raises_no_suspicion_of_the_unit():
    assert shot(table(time=[0.1, 0.2, 1e9])).series["ip"].time[-1] == 1e9


def test_durations_are_times():
    frame = table(time=pd.to_timedelta([100, 200, 300], unit="ms"))
    assert shot(frame).series["ip"].time.tolist() == [0.1, 0.2, 0.3]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"shot": np.float32([1150805012] * 3)}, "more digits than float32"),
        ({"shot": 1.15081e9}, "rounded"),
        ({"shot": [7, 7.5, 8]}, "row 1: shot 7.5 is not a whole number"),
        ({"shot": [7, 7, None]}, "row 2: column 'shot' is empty"),
        ({"time": [0.1, NAN, 0.3]}, "row 1: column 'time' has no finite time"),
        ({"time": pd.Timestamp("2024-01-01")}, "not numbers"),
        ({"note": pd.Series(["\udcff"] * 3, dtype=object)}, "not valid Unicode"),
        ({"time_until_disrupt": "soon"}, "holds 'soon'"),
        ({"te": [[1, 2], [1, 2], [1]]}, "row 2: profile 'te' has 1 channel, where row 0 has 2"),
    ],
)
def test_bad_columns_are_refused(columns, message):
    with pytest.raises(InputError, match=message):
        source(table(**columns))


def test_a_missing_column_gets_a_suggestion_and_its_cure_works():
    frame = table().rename(columns={"shot": "shot_no"})
    with pytest.raises(InputError, match=r"did you mean 'shot_no'\? Set columns\.shot"):
        source(frame)
    assert shot(frame, columns=Columns(shot="shot_no")).id.number == 7


@pytest.mark.parametrize(
    "date",
    ["2024-01-31T10:15:00Z", "31.01.2024", "1/31/2024", "31 Jan 2024", pd.Timestamp("2024-01-31")],
)
def test_dates_become_iso(date):
    assert shot(table(date=date)).date == "2024-01-31"


@pytest.mark.parametrize("date", ["01/02/2024", "150811", "Tuesday"])
def test_doubtful_dates_are_never_guessed(date):
    assert shot(table(date=date)).date == ""
    assert f"'{date}' on row 0" in notes(table(date=date))


def test_a_frame_is_neither_changed_nor_shared():
    frame = table(time=[0.3, 0.1, 0.2]).set_index(["shot", "time"])
    before = frame.copy()
    opened = source(frame)
    opened.read(opened.shots[0]).series["ip"].values[:] = 0
    pd.testing.assert_frame_equal(frame, before)
    frame.iloc[0, 0] = 0
    assert opened.read(opened.shots[0]).series["ip"].values.tolist() == [2, 3, 1]


@pytest.mark.parametrize("dtype", ["Float32", "Int8", "float16", ">f8", "category", "string"])
def test_columns_of_any_pandas_type(dtype):
    ip = pd.Series([1, 2, 3]).astype(dtype)
    assert shot(table(ip=ip)).series["ip"].values.tolist() == [1, 2, 3]


def test_a_parquet_list_column_is_a_profile(tmp_path):
    te = pa.array([[5, None], None, [1, 2], [3, 2]], pa.list_(pa.float32()))
    columns = {"shot": [7] * 4, "time": [0.3, 0.2, 0.1, 0.1], "te [keV]": te}
    pq.write_table(pa.table(columns), tmp_path / "shots.csv", row_group_size=3)
    opened = open_source(tmp_path / "shots.csv", ReadOptions())
    profile = opened.read(opened.shots[0]).series["te"]
    assert (opened.format, profile.unit) == ("Parquet table", "keV")
    assert_array_equal(profile.values, [[2, 2], [NAN, NAN], [5, NAN]])


@pytest.mark.parametrize(
    ("module", "limit"), [("load", "COLUMNS"), ("load", "VALUES"), ("long_table", "SHOTS")]
)
def test_limits(tmp_path, monkeypatch, module, limit):
    table(shot=[1, 2, 3]).to_parquet(tmp_path / "shots")
    monkeypatch.setattr(f"frnn.sources.tables.{module}.MAX_{limit}", 2)
    with pytest.raises(InputError, match=f"{limit.lower()}, and the limit is 2"):
        open_source(tmp_path / "shots", ReadOptions())


@pytest.mark.parametrize(
    ("name", "shots", "disruptive", "signals"),
    [("mast/shots.parquet", 661, 349, 16), ("cmod/random100.csv", 100, 45, 5)],
)
def test_real_tables(real_data, name, shots, disruptive, signals):
    opened = open_source(real_data / name, ReadOptions())
    read = [opened.read(each) for each in opened.shots]
    assert (len(read), sum(each.label.disruptive for each in read)) == (shots, disruptive)
    assert {len(each.series) for each in read} == {signals}

    if name.endswith("csv"):
        frame = pd.read_csv(real_data / name, converters={"ip": lambda text: float(text or "nan")})
    else:
        frame = pd.read_parquet(real_data / name)
    ip = np.concatenate([each.series["ip"].values for each in read])
    assert_array_equal(ip, frame.sort_values(["shot", "time"])["ip"])
