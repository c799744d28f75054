"""Inputs that are unlike those of training are named, and ordinary ones are not."""

import re

import numpy as np
import pandas as pd
import pytest

import frnn
from tests import synthetic

NEW = synthetic.table(12, seed=7).assign(shot=lambda table: table.shot + 1000)
FIRST = NEW.shot == NEW.shot.iloc[0]
EVERY_FOURTH = (NEW.time * 100).round() % 4 == 0

FAULTS = {
    "'ip' is far out of range in 12 of 12": NEW.assign(ip=NEW.ip / 1000),
    "'ip' is far out of range in 1 of 12": NEW.assign(ip=NEW.ip.mask(FIRST, NEW.ip * 1000)),
    "'ip' is far out of range .* its median is -": NEW.assign(ip=-NEW.ip),
    "'n_e' is far out of range": NEW.assign(n_e=NEW.n_e * 5),
    "'mode' is far out of range": NEW.assign(mode=0.0),
    "'n_e' is empty in 12 of 12": NEW.assign(n_e=np.nan),
    r"'n_e' is empty in 1 of 1 shot \(1150806000\)": NEW[FIRST].assign(n_e=np.nan),
    "'mode' is mostly missing": NEW.assign(mode=NEW["mode"].where(EVERY_FOURTH)),
    "'ip' is in kA, which the run cannot check": NEW.rename(columns={"ip": "ip [kA]"}),
}


@pytest.mark.parametrize("warning", FAULTS)
def test_the_faulty_signal_is_named_and_no_other(run, caplog, warning):
    run.predict(FAULTS[warning])
    [message] = caplog.messages
    assert re.match(warning, message)


def test_coarser_sampling_is_named_from_a_table_and_from_a_store(run, caplog, tmp_path):
    coarse = NEW[EVERY_FOURTH]
    for source in coarse, frnn.make_store(coarse, tmp_path / "s.h5", ["dt=0.01"]):
        caplog.clear()
        run.predict(source)
        assert caplog.text.count("it comes every 40 ms, where training had it every 10 ms") == 3


def test_evaluate_and_replay_warn_too(run, caplog):
    table = NEW.assign(ip=NEW.ip / 1000)
    run.evaluate(table)
    run.replay(NEW.shot.iloc[0], table)
    assert caplog.text.count("'ip' is far out of range") == 2


def test_ordinary_shots_pass_together_alone_and_cut_short(run, caplog):
    finer = NEW.assign(time=NEW.time / 2, time_until_disrupt=NEW.time_until_disrupt / 2)
    for table in NEW, NEW[FIRST], NEW[NEW.time < 0.025], finer:
        run.predict(table)
    assert not caplog.text


def test_one_failed_diagnostic_among_many_shots_is_only_noted(run, caplog):
    with caplog.at_level("INFO", "frnn"):
        run.predict(NEW.assign(n_e=NEW.n_e.mask(FIRST)))
    [record] = caplog.records
    assert (record.levelname, "'n_e' is empty in 1 of 12" in record.message) == ("INFO", True)


def test_measured_shots_pass(real_data, tmp_path, caplog):
    table = pd.read_parquet(real_data / "mast/shots.parquet")
    held_out = table.shot.isin(table.shot.unique()[::5])
    store = frnn.make_store(table[~held_out], tmp_path / "s.h5")
    keys = {"model.type": "threshold", "data.source": store, "out": tmp_path / "run"}
    run = frnn.fit({}, keys, quiet=True)
    caplog.clear()
    run.predict(table[held_out])
    assert not caplog.text
