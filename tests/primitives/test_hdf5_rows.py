import h5py
import numpy as np
import pytest

from frnn.primitives.hdf5_rows import RowReader
from frnn.primitives.threads import in_threads

RANDOM = np.random.default_rng(0)
ARRAYS = {
    "time": RANDOM.random(1000),
    "values": RANDOM.normal(size=(1000, 37)).astype(np.float32),
    "an odd number of bytes": RANDOM.random((1000, 3)) < 0.5,
    "zeros": np.zeros((1000, 2), np.float32),
    "every bit set": np.full((1000, 300), -1, np.int32),
}
RANGES = [(0, 1000), (0, 1), (6, 7), (7, 14), (5, 300), (993, 1000), (999, 1000)]


def written(path, array, rows=7, **options):
    with h5py.File(path, "w") as file:
        options = {"fletcher32": True, "chunks": (rows, *array.shape[1:])} | options
        file.create_dataset("x", data=array, **options)
    return path


@pytest.mark.parametrize("rows", [7, 1000])
@pytest.mark.parametrize("name", ARRAYS)
def test_threads_read_any_rows_without_h5py(tmp_path, monkeypatch, name, rows):
    with h5py.File(written(tmp_path / "x.h5", ARRAYS[name], rows)) as file:
        reader = RowReader(file["x"])
        monkeypatch.delattr(h5py.Dataset, "__getitem__")
        found = list(in_threads(lambda ends: reader.read(*ends), RANGES * 2, threads=4))
    for (start, stop), own in zip(RANGES * 2, found, strict=True):
        np.testing.assert_array_equal(own, ARRAYS[name][start:stop], strict=True)


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "gzip"},
        {"shuffle": True},
        {"chunks": (7, 5)},
        {"fletcher32": False},
        {"fletcher32": False, "chunks": None},
    ],
)
def test_a_dataset_that_was_repacked_is_read_too(tmp_path, options):
    with h5py.File(written(tmp_path / "x.h5", ARRAYS["values"], **options)) as file:
        np.testing.assert_array_equal(RowReader(file["x"]).read(5, 300), ARRAYS["values"][5:300])


@pytest.mark.parametrize("damage", ["a flipped bit", "swapped words"])
def test_damage_fails_the_rows_of_its_chunk_alone(tmp_path, damage):
    path = written(tmp_path / "x.h5", ARRAYS["values"])
    with h5py.File(path) as file:
        at = file["x"].id.get_chunk_info(2).byte_offset + 600
    content = bytearray(path.read_bytes())
    if damage == "a flipped bit":
        content[at] ^= 4
    else:
        content[at : at + 4] = content[at + 2 : at + 4] + content[at : at + 2]
    path.write_bytes(content)
    with h5py.File(path) as file:
        reader = RowReader(file["x"])
        np.testing.assert_array_equal(reader.read(0, 14), ARRAYS["values"][:14])
        for _ in range(2):
            with pytest.raises(OSError, match="read"):
                reader.read(10, 15)


def test_a_closed_file_is_not_read(tmp_path):
    with h5py.File(written(tmp_path / "x.h5", ARRAYS["time"])) as file:
        reader = RowReader(file["x"])
        reader.read(0, 10)
    with pytest.raises((ValueError, RuntimeError)):
        reader.read(0, 10)
