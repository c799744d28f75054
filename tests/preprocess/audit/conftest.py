import itertools

import numpy as np
import pandas as pd
import pytest

import frnn
from frnn.evaluate import AlarmSettings
from frnn.preprocess.audit import audit_store
from frnn.preprocess.store import Store


def _noise(shots=60, seed=0, times=None, lengths=((0.5, 1.0), (0.5, 1.0)), disruptive=None):
    """Three signals of white noise every 5 ms, and the column `lead`: infinite in clean shots.

    `times(end, disrupts)` samples a shot otherwise; `lengths` are those of clean and disruptive
    shots; `disruptive` lists the classes, which otherwise alternate.
    """
    random = np.random.default_rng(seed)
    tables = []
    classes = np.arange(shots) % 2 == 1 if disruptive is None else disruptive
    for number, disrupts in enumerate(classes):
        end = random.uniform(*lengths[int(disrupts)])
        time = times(end, disrupts) if times else np.arange(0, end, 0.005)
        signals = dict(zip("abc", random.normal(size=(3, len(time))), strict=True))
        lead = end - time if disrupts else np.inf
        tables.append(pd.DataFrame({"shot": number + 1, "time": time, "lead": lead} | signals))
    table = pd.concat(tables, ignore_index=True)
    return table.assign(time_until_disrupt=table.lead.replace(np.inf, np.nan))


@pytest.fixture(scope="session")
def noise():
    return _noise


@pytest.fixture(scope="session")
def dense_tail():
    """Every 20 ms, but every 2 ms over the last 100 ms before a disruption."""

    def times(end, disrupts):
        if not disrupts:
            return np.arange(0, end, 0.02)
        return np.concatenate([np.arange(0, end - 0.101, 0.02), end - 0.002 * np.arange(51)[::-1]])

    return times


@pytest.fixture
def audit(tmp_path):
    """Audits a table by way of a real store."""
    paths = (tmp_path / f"{k}.h5" for k in itertools.count())

    def run(table, *overrides, min_warning=0.03, **options):
        path = frnn.make_store(table.drop(columns="lead", errors="ignore"), next(paths), overrides)
        with Store(path) as store:
            alarm = AlarmSettings(min_warning=min_warning)
            return audit_store(store, store.entries, alarm, **options)

    return run


@pytest.fixture(scope="session")
def found():
    """The one finding of a kind, or None."""

    def pick(audit, kind):
        findings = [finding for finding in audit.findings if finding.kind == kind]
        assert len(findings) <= 1, findings
        return findings[0] if findings else None

    return pick
