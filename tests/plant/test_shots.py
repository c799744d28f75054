"""The population of shots: its make-up, its records, and what can be predicted from them."""

from collections import Counter
from itertools import islice

import jax
import numpy as np
import pytest
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.metrics import roc_auc_score

from frnn.plant import CAUSES, MACHINES, TICK, UNITS, simulate
from frnn.plant.sensors import NOISE
from frnn.plant.shots import BATCH, TICKS, _keys, _run, _sample
from frnn.primitives.errors import InputError
from frnn.primitives.shot import ShotId

SCALARS = ["ip", "lm", "dens", "pradtot", "pin", "energy", "energydt", "li", "q95"]


@pytest.fixture(scope="module", params=list(MACHINES))
def shots(request):
    return list(simulate(640, request.param, seed=7, profile_points=0))


def values(shot, name):
    return shot.series[name].values.astype(float)


def times(shot):
    return shot.series["ip"].time


def lead(shot):
    return (shot.label.disruption or np.inf) - times(shot)


def peaks(shots, score):
    """Each shot's highest score at least 30 ms ahead of any disruption."""
    return np.array([score(shot)[lead(shot) >= 0.03].max() for shot in shots])


def auc(shots, score):
    return roc_auc_score([shot.label.disruptive for shot in shots], peaks(shots, score))


def features(shot):
    ip, lm, dens, prad, pin, energy, energydt, li, q95 = (values(shot, n) for n in SCALARS)
    beta = energy / ip**2 / q95
    ratios = [dens / ip * 1e-13, lm / ip * 1e10, prad / pin, beta / li * 1e7, energydt / pin]
    return np.stack([*ratios, li, q95], axis=1)


def test_about_two_in_five_disrupt_and_every_cause_is_common(shots):
    causes = Counter(shot.label.cause for shot in shots)
    assert 0.33 < 1 - causes[""] / len(shots) < 0.47
    assert all(causes[cause] > 0.04 * len(shots) for cause in CAUSES)
    assert all(bool(shot.label.cause) == shot.label.disruptive for shot in shots)


def test_every_shot_has_the_same_grid_and_ends_at_its_disruption(shots):
    for shot in shots:
        assert list(shot.series) == SCALARS
        for name, series in shot.series.items():
            assert np.array_equal(series.time, 0.005 * np.arange(len(series.values)))
            assert (series.time.dtype, series.values.dtype) == (np.float64, np.float32)
            assert np.isfinite(series.values).all()
            assert series.unit == UNITS[name]
        if shot.label.disruptive:
            assert 0 <= lead(shot)[-1] < 0.005 + 1e-9
        else:
            assert 2.39 < times(shot)[-1] <= 4
            assert values(shot, "ip")[-1] < 0.4 * values(shot, "ip").max()


@pytest.mark.parametrize(
    ("cause", "symptom"),
    [
        ("density limit", lambda shot: values(shot, "dens") / values(shot, "ip")),
        ("locked mode", lambda shot: values(shot, "lm") / values(shot, "ip")),
        ("beta limit", lambda s: values(s, "energy") / values(s, "ip") ** 2 / values(s, "q95")),
        ("impurity radiation", lambda shot: values(shot, "pradtot") / values(shot, "pin")),
    ],
)
def test_a_cause_shows_in_the_signals_and_so_do_its_near_misses(shots, cause, symptom):
    disrupted = [shot for shot in shots if shot.label.disruptive]
    at_the_end = np.array([symptom(shot)[-1] for shot in disrupted])
    this_cause = np.array([shot.label.cause == cause for shot in disrupted])
    assert roc_auc_score(this_cause, at_the_end) > 0.9

    survived = peaks([shot for shot in shots if not shot.label.disruptive], symptom)
    warned = peaks([shot for shot in shots if shot.label.cause == cause], symptom)
    assert (survived > np.quantile(warned, 0.1)).any()


def test_disruptions_are_predictable_from_all_signals_but_not_from_one(shots):
    for name in SCALARS:
        for sign in (1, -1):
            assert auc(shots, lambda shot, n=name, s=sign: s * values(shot, n)) < 0.8

    train, test = shots[:400], shots[400:]
    rows = np.concatenate([features(shot)[::-8] for shot in train])
    soon = np.concatenate([lead(shot)[::-8] < 0.12 for shot in train])
    forest = ExtraTreesClassifier(20, min_samples_leaf=3, random_state=0).fit(rows, soon)
    assert 0.93 < auc(test, lambda shot: forest.predict_proba(features(shot))[:, 1]) < 1


def test_neither_clock_nor_shot_number_nor_noise_tells_the_outcome(shots):
    disruptive = [shot.label.disruptive for shot in shots]
    assert auc(shots, times) < 0.5
    assert roc_auc_score(disruptive, [shot.id.number for shot in shots]) == pytest.approx(
        0.5, abs=0.07
    )
    # Second differences remove the ramps of the current and leave its noise.
    noise = [np.diff(values(s, "ip"), 2)[-50:] / values(s, "ip")[-50:] / np.sqrt(6) for s in shots]
    spread = np.std(noise, axis=1)
    assert np.mean(spread) == pytest.approx(NOISE["ip"], rel=0.1)
    assert roc_auc_score(disruptive, spread) == pytest.approx(0.5, abs=0.07)


def test_a_shot_depends_on_its_seed_and_place_alone(shots):
    machine = shots[0].id.machine.removeprefix("simulated-")
    again = list(simulate(BATCH + 2, machine, seed=7, profile_points=0))
    assert [shot.id.number for shot in again] == list(range(7_000_001, 7_000_003 + BATCH))
    for shot, twin in zip(shots, again, strict=False):
        assert shot.label == twin.label
        assert all(np.array_equal(values(shot, name), values(twin, name)) for name in SCALARS)
    other = next(simulate(1, machine, seed=8, profile_points=0))
    assert other.id.number == 8_000_001
    assert values(other, "ip")[0] != values(shots[0], "ip")[0]


@pytest.mark.parametrize(("dt", "stride", "own_stride"), [(1e-4, 1, 50), (0.01, 2, 1)])
def test_the_sampling_period_changes_only_the_noise(shots, dt, stride, own_stride):
    machine = shots[0].id.machine.removeprefix("simulated-")
    for shot, twin in zip(shots, simulate(12, machine, 7, dt=dt, profile_points=0), strict=False):
        assert shot.label == twin.label
        usual, resampled = values(shot, "energy")[::stride], values(twin, "energy")[::own_stride]
        both = min(len(usual), len(resampled))
        assert max(len(usual), len(resampled)) - both <= 1
        np.testing.assert_allclose(resampled[:both], usual[:both], rtol=8 * NOISE["energy"])


def test_profiles_come_by_default_and_change_no_scalar():
    shot = next(simulate(1_000_000))
    bare = next(simulate(1, profile_points=0))
    assert shot.id == ("simulated-large", 1)
    for name in SCALARS:
        scale = np.abs(values(bare, name)).max()
        np.testing.assert_allclose(values(shot, name), values(bare, name), atol=1e-5 * scale)
    for name, low, high in [("etemp_profile", 1e3, 2e4), ("edens_profile", 2e19, 2e20)]:
        assert values(shot, name).shape == (len(times(shot)), 32)
        assert low < np.median(values(shot, name)[:, 0]) < high


def test_a_shots_arrays_are_not_views_of_larger_ones():
    for shot in islice(simulate(BATCH), 3):
        for series in shot.series.values():
            assert series.values.base is None
            assert series.time.base is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"machine": "larg"}, "did you mean 'large'"),
        ({"machine": "jet"}, "large, small"),
        ({"shots": 0}, "shots"),
        ({"shots": 2.5}, "shots"),
        ({"shots": 1_000_001}, "shots"),
        ({"seed": -1}, "seed"),
        ({"dt": 0}, "dt"),
        ({"dt": 5}, "seconds"),
        ({"dt": float("nan")}, "dt"),
        ({"profile_points": -1}, "profile_points"),
        ({"profile_points": 1}, "profile_points"),
    ],
)
def test_bad_arguments_are_refused_before_any_shot_is_asked_for(arguments, message):
    with pytest.raises(InputError, match=message):
        simulate(**{"shots": 1} | arguments)


def test_no_reading_depends_on_a_later_state():
    machine, shot = MACHINES["large"], ShotId("simulated-large", 1)
    _, params, _, states = next(_run(machine, iter([shot] * BATCH)))
    grid = 0.005 * np.arange(801)
    keys = _keys(shot, "sensors", len(grid))
    for cut in (0.5005, 0.5055):
        later = TICK * np.arange(TICKS) > cut
        changed = jax.tree.map(lambda past, later=later: np.where(later, 2 * past, past), states)
        one, other = (_sample(params, history, grid, keys, 32) for history in (states, changed))
        for name in UNITS:
            assert np.array_equal(one[name][grid <= cut], other[name][grid <= cut])
            assert not np.array_equal(one[name], other[name])
