import contextlib
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from frnn.primitives.errors import InputError
from frnn.sources.files import plain_numbers, read_matrix

CLEAN = "40.0 -1234.5\n40.001 nan\n40.002 1e20\n"
VALUES = [[40.0, -1234.5], [40.001, np.nan], [40.002, 1e20]]
SAVED = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "no last line end": CLEAN.rstrip(),
    "tabs": CLEAN.replace(" ", "\t"),
    "commas": CLEAN.replace(" ", ",").replace("nan", ""),
    "padded": "  " + CLEAN.replace(" ", "    ").replace("\n", " \n  "),
    "decimal commas": CLEAN.replace(".", ","),
    "semicolons": CLEAN.replace(" ", ";").replace(".", ","),
    "trailing delimiters": CLEAN.replace(" ", ";").replace("\n", ";\n"),
    "title": f"Plasma current of shot 5\n\n{CLEAN}",
    "comments": f"# from the archive, on 3 May\n{CLEAN}% end\n",
    "header": f"time ip\n{CLEAN}",
    "units": f"time ip\ns kA\n{CLEAN}",
    "remarks": "time,ip,note\n" + CLEAN.replace(" ", ",").replace("\n", ",checked\n"),
    "fortran": CLEAN.replace("1e20", "1.0D+20"),
    "utf-16": CLEAN.encode("utf-16"),
}


def read(folder, content):
    path = folder / "ip.txt"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_matrix(path, None)


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_gives_the_same_numbers(tmp_path, way):
    np.testing.assert_array_equal(read(tmp_path, SAVED[way]).values, VALUES)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1 2\n3 4\n5\n", "line 3: has 1 cell.*truncated"),
        ("1 2 3\n4\n5 6\n7 8\n", "line 1: has 3 cells"),
        ("0.1 O.5\n0.2 1\n0.3 2\n", "line 1: .*'O.5'"),
        ("O.1 0.5\n0.2 1\n0.3 2\n", "line 1: .*'O.1'"),
        ("1.00000e+00 1.25000e+06\n2.00000e+00 1.25000e+0", "partway through a number"),
        ("time,ip\nabout 0.1,1\n0.2,1\n", "line 2: column 'time' holds 'about 0.1'"),
        ("time,ip\n", "no rows"),
        ("", "is empty"),
        (b"\x00\x01\x02", "binary"),
    ],
)
def test_a_damaged_file_is_named_with_its_fault(tmp_path, content, message):
    with pytest.raises(InputError, match=f"ip.txt.*{message}"):
        read(tmp_path, content)


@given(
    arrays(np.float64, array_shapes(min_dims=2, max_dims=2, max_side=9)),
    st.sampled_from(["%.5e", "%.18e", "%g", "%.3f"]),
    st.sampled_from(" \t,"),
)
def test_the_quick_path_gives_exactly_what_numpy_does(values, form, delimiter):
    text = io.BytesIO()
    np.savetxt(text, values, form, delimiter)
    expected = np.loadtxt(io.BytesIO(text.getvalue()), delimiter=delimiter, ndmin=2)
    np.testing.assert_array_equal(plain_numbers(text.getvalue()), expected, strict=True)


PIECES = [*'0123456789 \t\n\n\r,;.-+e#"[]', "nan", "inf", "time", "[ms]", "s", "1.5 2\n", "\xe9"]


@settings(max_examples=200)
@given(st.binary(max_size=60) | st.lists(st.sampled_from(PIECES), max_size=30).map("".join))
def test_any_content_gives_numbers_or_an_input_error(tmp_path_factory, content):
    with contextlib.suppress(InputError):
        matrix = read(tmp_path_factory.getbasetemp(), content)
        assert matrix.values.dtype == np.float64
        assert len(matrix.values) == len(matrix.lines)
