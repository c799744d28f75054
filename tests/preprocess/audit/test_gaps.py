import numpy as np
import pytest


def freeze(table, rows):
    return table.a.mask(rows).groupby(table.shot).ffill()


def test_a_gap_that_opens_in_time_is_a_leak(noise, audit, found):
    table = noise()
    table["a"] = table.a.mask((table.lead < 0.1) | (table.time < 0.15))
    finding = found(audit(table), "gaps")
    assert finding.severity == "leak"
    assert finding.message.startswith("'a' is missing")
    assert "100% of disruptive shots and 0% of clean" in finding.message


def test_values_that_freeze_in_time_are_a_leak(noise, audit, found):
    table = noise()
    table["a"] = freeze(table, table.lead < 0.1)
    assert found(audit(table), "frozen").severity == "leak"


@pytest.mark.parametrize(("min_warning", "severity"), [(0.03, "warning"), (0.01, "leak")])
def test_min_warning_decides_whether_a_late_fault_is_a_leak(
    min_warning, severity, noise, audit, found
):
    table = noise()
    late = table.lead < 0.025
    table = table.assign(a=freeze(table, late), b=table.b.mask(late))
    result = audit(table, min_warning=min_warning)
    assert found(result, "gaps").severity == found(result, "frozen").severity == severity


@pytest.mark.parametrize("disruptive", [True, False])
def test_a_signal_that_one_class_lacks_is_a_leak(disruptive, noise, audit, found):
    table = noise()
    table["b"] = table.b.mask(np.isfinite(table.lead) == disruptive)
    result = audit(table)
    assert found(result, "gaps").severity == "leak"
    assert result.coverage["b"]["disruptive" if disruptive else "clean"]["present"] == 0


def test_a_leak_is_seen_among_random_gaps_and_in_only_some_shots(noise, audit, found):
    table = noise(200)
    stray = np.random.default_rng(1).random(len(table)) < 0.05
    table["a"] = table.a.mask(stray | ((table.lead < 0.1) & (table.shot % 4 == 0)))
    assert found(audit(table), "gaps").severity == "leak"


def test_a_gap_that_moves_between_signals_is_a_leak(noise, audit, found):
    table = noise()
    for k, name in enumerate("abc"):
        table[name] = table[name].mask((table.lead < 0.1) & (table.shot % 3 == k))
    assert found(audit(table), "gaps").severity == "leak"


def test_a_signal_that_ends_early_in_both_classes_gives_nothing_away(noise, audit):
    table = noise()
    table["a"] = table.a.mask(table.groupby("shot").time.transform("max") - table.time < 0.1)
    assert not audit(table).findings


@pytest.mark.parametrize("lengths", [((0.3, 0.5), (2, 3)), ((2, 3), (0.3, 0.5))])
def test_the_longer_class_is_not_blamed_for_meeting_more_faults(lengths, noise, audit):
    table = noise(200, lengths=lengths)
    faults = np.random.default_rng(1).random((2, len(table))) < 0.005
    table = table.assign(a=freeze(table, faults[0]), b=table.b.mask(faults[1]))
    assert {finding.kind for finding in audit(table).findings} <= {"elapsed_time"}


def test_a_beam_that_stays_off_more_often_in_clean_shots_is_not_frozen(noise, audit):
    table = noise(200)
    table["a"] = table.a.mask(table.shot % 4 == 1, 0.0)
    assert not audit(table).findings


def test_a_late_diagnostic_leaks_only_if_it_is_later_in_one_class(noise, audit, found):
    table = noise(lengths=((0.6, 1), (0.2, 0.6)))
    assert not found(audit(table.assign(a=table.a.mask(table.time < 0.5))), "gaps")

    table = noise()
    later = table.time < np.where(np.isfinite(table.lead), 9, 0.3)
    assert found(audit(table.assign(a=table.a.mask(later))), "gaps").severity == "leak"
