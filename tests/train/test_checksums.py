"""A job verifies its store's checksums once, and trusts no other file on that account."""

import pickle
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest

import frnn
from frnn.config import load_config
from frnn.predictor.folder import RunFolder
from frnn.predictor.job_data import with_data
from frnn.primitives.hdf5_rows import RowReader
from frnn.train.setup import set_up_job


@pytest.fixture
def job_on_a_store(conf, shots_csv, tmp_path, command):
    store = tmp_path / "shots.h5"
    assert command("preprocess", shots_csv, "--out", store)[0] == 0
    config = load_config(conf, {"data.source": store})
    with (folder := RunFolder(config.out)).claim():
        return set_up_job(config, folder)


def test_a_job_verifies_each_checksum_once(job_on_a_store, monkeypatch):
    monkeypatch.setattr(RowReader, "_check", None)
    with job_on_a_store.open_store() as store, pickle.loads(pickle.dumps(store)) as sent:
        shot = job_on_a_store.splits["train"][0]
        np.testing.assert_array_equal(store.read(shot).values, sent.read(shot).values)


@pytest.mark.parametrize("how", ["staged", "renamed over it", "written to"])
def test_a_copy_or_a_changed_store_is_verified_afresh(job_on_a_store, tmp_path, how):
    job, copy = job_on_a_store, tmp_path / "copy.h5"
    content = bytearray(job.store.read_bytes())
    with h5py.File(job.store) as file:
        content[file["values"].id.get_chunk_info(0).byte_offset] ^= 1
    (job.store if how == "written to" else copy).write_bytes(content)
    if how == "staged":
        job = replace(job, config=with_data(job.config, staged=copy))
    elif how == "renamed over it":
        shutil.copystat(job.store, copy)
        copy.replace(job.store)
    with job.open_store() as store, pytest.raises(frnn.InputError, match="is damaged"):
        store.read(store.entries[0])
