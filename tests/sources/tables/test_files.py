import contextlib
import gzip
import io
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from frnn.primitives.errors import InputError
from frnn.sources.recognise import open_source
from frnn.sources.source import ReadOptions
from frnn.sources.tables.load import read_table
from frnn.sources.tables.table import find_column

CLEAN = """\
shot,time,time_until_disrupt,ip,n_e
1150805012,40.0,0.5,-1234.5,1e20
1150805012,40.001,0.499,NaN,1.5e20
30421,0.1,NaN,0.25,2e19
"""
HEADER, BODY = CLEAN.split("\n", 1)
EXPECTED = [
    (30421, None, {"ip": ([0.1], [0.25]), "n_e": ([0.1], [2e19])}),
    (
        1150805012,
        40.5,
        {"ip": ([40.0, 40.001], [-1234.5, np.nan]), "n_e": ([40.0, 40.001], [1e20, 1.5e20])},
    ),
]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
SPACED = CLEAN.replace(",", "   ")
PARQUET = pd.read_csv(io.StringIO(CLEAN)).to_parquet()


def with_column(name, cell):
    return f"{HEADER},{name}\n" + BODY.replace("\n", f",{cell}\n")


SAVED = {
    "clean": CLEAN,
    "parquet": PARQUET,
    "gzip": gzip.compress(CLEAN.encode()),
    "no last line end": CLEAN.rstrip(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "utf-16 unmarked": CLEAN.encode("utf-16-be"),
    "windows-1252": with_column("note", "façade").encode("cp1252"),
    "tabs": CLEAN.replace(",", "\t").replace("NaN", ""),
    "bars": CLEAN.replace(",", "|"),
    "spaces": "  " + SPACED,
    "spaces and units": SPACED.replace("time ", "time [s] ").replace("ip", "ip (A)"),
    "spaces and decimal commas": SPACED.replace(".", ","),
    "spaces under a long title": "Shots from the second campaign, as exported today\n" + SPACED,
    "header in a comment": "# two shots\n# " + SPACED,
    "decimal commas": EUROPEAN,
    "grouped thousands": EUROPEAN.replace("1234", "1.234"),
    "spaced thousands": EUROPEAN.replace("1234,5", "1\N{NO-BREAK SPACE}234,500"),
    "a column with points among commas": EUROPEAN.replace("1,5e20", "1.5e20"),
    "quoted decimal commas": re.sub("[^;\n]+", r'"\g<0>"', EUROPEAN).replace(";", ","),
    "delimiter hint": "sep=;\n" + EUROPEAN,
    "padding and capitals": f"{HEADER.upper()}\n{BODY}".replace(",", " , "),
    "titles": "Shots, exported\nYear,2024,,,\n\n" + CLEAN,
    "long preamble": "# a, b, c, d, e\n" * 500 + CLEAN,
    "comments and blank rows": CLEAN.replace("\n", "\n# note, 1\n\n,,,,\n  \n"),
    "row of units": f"{HEADER}\n-,s,s,A,m^-3\n{BODY}",
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "trailing delimiters on rows": f"{HEADER}\n" + BODY.replace("\n", ",,\n"),
    "trailing delimiter on header": f"{HEADER},\n{BODY}",
    "joined files": CLEAN + CLEAN,
    "unnamed index": f",{HEADER}\n" + "".join(f"0,{row}\n" for row in BODY.split()),
    "repeated column": with_column("flag,FLAG", "a,a"),
    "cells of several lines": with_column("note", '"a, ""b""\n\n# c"'),
    "tabs and a cell of numbers": with_column("note", "see 1 2 3").replace(",", "\t"),
    "spaces before quotes": with_column("note", ' "a, b"'),
    "inch marks": with_column("port", '8" flange'),
    "fortran": CLEAN.replace("e20", "D+20").replace("-", "\N{MINUS SIGN}"),
    **{f"gap {gap}": CLEAN.replace("NaN", gap) for gap in ("", "NA", "#N/A", "null", "-", " ")},
}


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "shots.dat"

    def save(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


def contents(path, **options):
    source = open_source(path, ReadOptions(**options))
    return [
        (
            shot.id.number,
            shot.label and shot.label.disruption,
            {k.casefold(): (s.time.tolist(), s.values.tolist()) for k, s in shot.series.items()},
        )
        for shot in map(source.read, source.shots)
    ]


@pytest.mark.parametrize("way", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(save, way):
    np.testing.assert_equal(contents(save(SAVED[way])), EXPECTED)


REFUSED = {
    "is empty": " \n",
    "no header": BODY,
    "header and no rows": HEADER,
    "binary": bytes(range(256)),
    "is binary or damaged": CLEAN.replace("NaN", "NaN\0"),
    "spreadsheet": b"PK\x03\x04" + bytes(40),
    "damaged gzip": SAVED["gzip"][:-12],
    "damaged Parquet": PARQUET[:-20],
    "binary or damaged": CLEAN.encode("utf-16")[:-1],
    "expands past the limit": gzip.compress(b"0" * (2**24 + 1)),
    "line 5: has 1,048,577 bytes": CLEAN + "0" * 2**20,
    "10,001 columns": "a," * 10_000 + "a\n",
    "line 4: has 3 cells where the table has 5; is the file truncated": CLEAN[:-11],
    "line 2: has 4 cells": CLEAN.replace(",1e20", ""),
    "line 4: has 6 cells": "# note\n" + CLEAN.replace("0.499", "0,499"),
    "line 2: has more cells than the header": f"{HEADER}\n" + BODY.replace("\n", ",1\n"),
    "line 3: has a quotation mark left open": CLEAN.replace("1.5e20", '"1.5e20'),
    "line 4: has a quotation mark left open": CLEAN.replace("2e19", '"2e1'),
    "line 6: column 'n_e' holds 'failed'": "Title\n\n" + EUROPEAN.replace("2e19", "failed"),
    "line 6: column 'ip' holds '0.2x'": with_column("note", '"a\nb"').replace("0.25", "0.2x"),
    "line 2: column 'shot' is empty": CLEAN.replace("1150805012", "#N/A", 1),
    "line 2: the mark in '1.234' could be": "shot;time;ip;li\n1;0,1;1.234;0.5\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_file_is_refused_with_its_place_and_cause(save, message):
    with pytest.raises(InputError, match=rf"shots\.dat.*{message}"):
        contents(save(REFUSED[message]))


def test_what_is_not_a_file_is_refused(tmp_path):
    with pytest.raises(InputError, match="no such file"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="is a folder"):
        read_table(tmp_path)


def test_an_ambiguous_comma_needs_the_decimal_mark(save):
    path = save("shot;ip\n1;1,234\n")
    with pytest.raises(InputError, match=r"line 2: .*'1,234'.*decimal=','"):
        read_table(path)
    assert [read_table(path, mark)["ip"].item() for mark in ",."] == [1.234, 1234]


@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
def test_any_table_is_indexed_by_line(save, delimiter):
    text = "Split of the year\nMachine:,jet\n\nShot,split\n1150805012,train\n# moved\n8,test\n"
    frame = read_table(save(text.replace(",", delimiter)))
    assert frame.index.name == "line"
    assert frame["split"].to_dict() == {5: "train", 7: "test"}
    assert frame[find_column(frame, "shot")].tolist() == [1150805012, 8]


def test_a_mistyped_first_row_is_not_taken_for_the_header(save):
    frame = read_table(save("shot,split\nabout 7,train\n8,test\n"))
    assert frame["shot"].to_dict() == {2: "about 7", 3: "8"}


def test_a_fault_far_into_a_large_file_is_placed(save):
    rows = BODY * 50_000
    with pytest.raises(InputError, match="line 150002: has 2 cells"):
        read_table(save(f"{HEADER}\n{rows}1,2\n{BODY}"))
    with pytest.raises(InputError, match="line 150002: column 'ip' holds 'x'"):
        contents(save(f"{HEADER}\n{rows}1,2,,x,\n"))
    with pytest.raises(InputError, match="line 2: has a quotation mark left open"):
        read_table(save(f'{HEADER}\n1,2,,"3,4\n{rows}'))


def test_one_column_and_parquet_rows(save):
    assert read_table(save("shot\n5\n6\n"))["shot"].to_dict() == {2: 5, 3: 6}
    index = read_table(save(PARQUET)).index
    assert (index.name, index.tolist()) == ("row", [0, 1, 2])


@given(st.lists(st.floats(allow_nan=False), min_size=1), st.sampled_from(".,"))
def test_numbers_are_read_to_the_last_bit(save, values, mark):
    text = "shot;x\n" + "".join(f"1;{value!r}\n" for value in [0.5, *values])
    assert read_table(save(text.replace(".", mark)))["x"].tolist() == [0.5, *values]


PIECES = st.binary(max_size=3) | st.sampled_from(
    [
        piece.encode()
        for piece in (
            *',;|\t \n\r"#.-e[]()é',
            *("shot", "time", "date", "machine", "ms", "true", "nan", "inf", "1e308", "9" * 20),
        )
    ]
)


@st.composite
def damaged_files(draw):
    content = SAVED[draw(st.sampled_from(list(SAVED)))]
    data = bytearray(content.encode() if isinstance(content, str) else content)
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(data)))
        data[at : at + draw(st.integers(0, 8))] = draw(PIECES)
    return bytes(data)


@pytest.mark.filterwarnings("error")
@settings(max_examples=400)
@given(damaged_files() | st.lists(PIECES, max_size=30).map(b"".join))
def test_any_bytes_give_sound_shots_or_an_input_error(save, data):
    path = save(data)
    with contextlib.suppress(InputError):
        assert read_table(path).index.is_unique
        for _, _, signals in contents(path):
            for time, values in signals.values():
                assert len(time) == len(values)
                assert np.isfinite(time).all()
                assert time == sorted(set(time))
