import pandas as pd
import pytest
from matplotlib.figure import Figure

from frnn.primitives.errors import InputError
from frnn.primitives.outputs import FIGURE_SUFFIXES, TABLE_SUFFIXES, Outputs, keeping_edits

SUFFIXES = (*TABLE_SUFFIXES, *FIGURE_SUFFIXES, ".md", ".html")
OUTPUTS = Outputs("frnn test", ("shot", "score"), SUFFIXES)


def write(path, score):
    paths = OUTPUTS.check(path)
    OUTPUTS.write_table(paths, pd.DataFrame({"shot": [1, 2], "score": score}))
    OUTPUTS.write_figure(paths, lambda: Figure(figsize=(score, 0.1)))
    if path.suffix in (".md", ".html"):
        OUTPUTS.write_page(path, f"score {score}")
    return path.read_bytes()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_unedited_output_is_replaced_quietly(tmp_path, caplog, suffix):
    path = tmp_path / f"a{suffix}"
    path.touch()
    first, second = write(path, 0.1), write(path, 0.2)
    assert first != second
    assert contents(tmp_path) == {path.name: second}
    assert not caplog.records


@pytest.mark.parametrize(
    ("suffix", "read"), [(".csv", pd.read_csv), (".parquet", pd.read_parquet)], ids=TABLE_SUFFIXES
)
def test_every_edit_to_a_table_is_kept_under_its_own_name(tmp_path, caplog, suffix, read):
    path = tmp_path / f"a{suffix}"
    write(path, 0.1)
    table = read(path)
    edits = [table.assign(note="mine"), pd.concat([table, table]), table.replace({2: 3})]
    for edited in edits:
        getattr(edited, f"to_{suffix[1:]}")(path, index=False)
        write(path, 0.1)
    assert read(path).equals(table)
    for number, edited in enumerate(edits, start=1):
        assert read(tmp_path / f"a.{number}{suffix}").to_dict("list") == edited.to_dict("list")
        assert f"kept as a.{number}{suffix}" in caplog.text


@pytest.mark.parametrize("suffix", [*FIGURE_SUFFIXES, ".md", ".html"])
def test_an_edited_figure_or_page_is_kept(tmp_path, suffix):
    path = tmp_path / f"a{suffix}"
    edited = write(path, 0.1) + b"mine"
    path.write_bytes(edited)
    new = write(path, 0.1)
    assert contents(tmp_path) == {path.name: new, f"a.1{suffix}": edited}


def test_without_a_usable_cache_only_an_output_that_differs_is_kept(tmp_path, monkeypatch):
    """Outputs of an earlier release, or of another computer, have no note in the cache either."""
    (tmp_path / "cache").write_text("not a folder")
    monkeypatch.setenv("FRNN_CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "out" / "a.csv"
    first, _, second = write(path, 0.1), write(path, 0.1), write(path, 0.2)
    assert contents(path.parent) == {"a.csv": second, "a.1.csv": first}


def test_a_failed_write_leaves_an_edited_file_in_place(tmp_path):
    (tmp_path / "a.csv").write_text("mine")
    with pytest.raises(KeyboardInterrupt), keeping_edits(tmp_path / "a.csv"):
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"a.csv": b"mine"}


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("content", [b"shot,mine\n", b"\xff\xfe\x00", b"\n"])
def test_a_file_of_another_kind_is_refused(tmp_path, suffix, content):
    (tmp_path / f"a{suffix}").write_bytes(content)
    with pytest.raises(InputError, match="left alone"):
        OUTPUTS.check(tmp_path / f"a{suffix}")
