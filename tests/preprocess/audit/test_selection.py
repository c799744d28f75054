from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import frnn
from frnn.evaluate import AlarmSettings
from frnn.preprocess.audit import audit_store
from frnn.preprocess.store import Store

BRIEF = ((0.1, 0.2), (0.1, 0.2))


def test_classes_from_two_ranges_of_shots_are_reported(noise, audit, found):
    finding = found(audit(noise(disruptive=np.arange(60) >= 25, lengths=BRIEF)), "campaigns")
    assert finding.severity == "warning"
    assert "100% of disruptive shots and 0% of clean ones come after shot 25" in finding.message


def test_classes_from_alternating_campaigns_are_reported(noise, audit, found):
    result = audit(noise(disruptive=np.arange(80) // 10 % 2 == 1, lengths=BRIEF))
    assert "8 unbroken runs, where chance would give 41" in found(result, "campaigns").message


def test_classes_from_different_years_are_reported(noise, found, tmp_path):
    table = noise(lengths=BRIEF).drop(columns="lead")
    with Store(frnn.make_store(table, tmp_path / "shots.h5")) as store:
        dated = [
            replace(entry, date="2016-03-01" if entry.label.disruptive else "2012-07-09")
            for entry in store.entries
        ]
        result = audit_store(store, dated, AlarmSettings())
    assert "come after 2012-07-09" in found(result, "campaigns").message


@pytest.mark.parametrize(("rate", "severity"), [(0, "leak"), (0.25, "warning"), (0.5, None)])
def test_machines_differ_in_everything_but_should_not_in_class(rate, severity, noise, audit):
    mixed = np.random.default_rng(0).permutation(80) < 80 * rate
    first = noise(disruptive=mixed, lengths=BRIEF)
    second = noise(seed=1, disruptive=~mixed, times=lambda end, _: np.arange(0, end, 0.01))
    second = second.assign(a=second.a + 100, b=np.nan)
    result = audit(pd.concat([first.assign(machine="one"), second.assign(machine="two")]))
    findings = {each.kind: each.severity for each in result.findings if each.kind != "few_shots"}
    assert findings == ({"machines": severity} if severity else {})


@pytest.mark.parametrize("relabelled", [False, True])
def test_a_copied_shot_is_a_leak(relabelled, noise, audit, found):
    table = noise(lengths=BRIEF)
    copy = table[table.shot == 2].assign(shot=99)
    if relabelled:
        copy["time_until_disrupt"] = np.nan
    finding = found(audit(pd.concat([table, copy])), "duplicates")
    assert finding.severity == "leak"
    assert "shot 2 = shot 99" in finding.message
    assert ("labels differ" in finding.message) == relabelled


def test_exclusions_are_counted_and_reported_only_if_they_favour_a_class(noise, audit, found):
    result = audit(noise(lengths=((0.5, 1), (0.1, 0.7))), "min_duration=0.4")
    left_out = result.exclusions["disruptive"]["too short"]
    assert result.exclusions == {"disruptive": {"too short": 30 - result.shots["disruptive"]}}
    assert f"{100 * left_out / 30:.3g}% of disruptive" in found(result, "exclusions").message

    fair = audit(noise(), "min_duration=0.7")
    assert set(fair.exclusions) == {"clean", "disruptive"}
    assert not found(fair, "exclusions")
