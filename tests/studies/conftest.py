import pytest

import frnn
from tests import synthetic


@pytest.fixture(scope="session")
def rival(tmp_path_factory, shots_csv):
    """On the same test shots as `run`: a baseline, with derived signals and an alarm rule."""
    signals = {
        "ip": {},
        "n_e": {},
        "mode": {},
        "size": {"derive": {"op": "ratio", "of": ["mode", "ip"]}},
        "rise": {"derive": {"op": "difference", "of": "mode", "over": 0.05}},
    }
    overrides = {
        "data.source": shots_csv,
        "data.signals": signals,
        "model.type": "neighbours",
        "alarm.persistence": 0.01,
        "out": tmp_path_factory.mktemp("runs") / "=riv|al",
    }
    return frnn.fit(synthetic.TINY, overrides, quiet=True)
