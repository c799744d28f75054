import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from frnn.preprocess.features import with_changes, with_changes_at
from frnn.preprocess.normalise import METHODS, NormaliserSettings, fit_normaliser, unused_keys
from frnn.primitives.shot import Label, Shot, ShotId, Signal

TYPES = list(METHODS)


def shot(values, machine="jet", missing=False):
    values = np.array(values, np.float32).reshape(-1, 1)
    missing = np.isnan(values) | np.reshape(missing, (-1, 1))
    return Shot(ShotId(machine, 1), Label(), np.arange(len(values)) / 1e3, values, missing)


def fitted(kind, shots, **settings):
    normaliser = fit_normaliser(NormaliserSettings(type=kind, **settings), [Signal("x")], shots)
    return lambda *args, **kwargs: normaliser(shot(*args, **kwargs))[:, 0]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("var", [3, 5]),
        ("meanvar", [1, 3]),
        ("minmax", [1, 2]),
        ("averagevar", [3, (5 + 3 / np.e) / (1 + 1 / np.e)]),
        ("robust", np.arcsinh(np.array([2, 6]) / (6 / 1.349))),
    ],
)
def test_cases_worked_by_hand(kind, expected):
    # Means 1, 4 and 20, deviations 1, 2 and 10; quartiles of all values 2, 4 and 8 (nearly).
    shots = (
        [shot([0, 2]), shot([2, 6]), shot([10, 30])]
        if kind != "robust"
        else [shot([0, 2, 4, 8, 99])]
    )
    np.testing.assert_allclose(fitted(kind, shots, window_decay=1)([6, 10]), expected, rtol=1e-6)


@pytest.mark.parametrize("kind", TYPES)
def test_a_density_with_wild_shots_stays_informative_in_float16(kind):
    rng = np.random.default_rng(0)
    shots = [shot(rng.normal(1e20, 1e19, 50)) for _ in range(20)]
    wild = shot([1e20, 3e38, -3e38, 1e20])
    probe = [8e19, 1.2e20, 3e38]
    with_wild = fitted(kind, [*shots, wild])(probe).astype(np.float16)
    assert np.isfinite(with_wild).all()
    assert with_wild[1] - with_wild[0] > 0.5
    np.testing.assert_allclose(with_wild, fitted(kind, shots)(probe), rtol=0.1, atol=0.05)


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("constant", [0, 0.1, np.nan])
def test_a_signal_that_never_varied_is_ignored(kind, constant):
    assert not fitted(kind, [shot([constant] * 7)] * 3)([constant, 1e6]).any()


@pytest.mark.parametrize("kind", TYPES)
def test_beam_power_that_is_mostly_off_keeps_a_sensible_scale(kind):
    shots = [shot([0] * 10)] * 8 + [shot([0] * 5 + [2e6] * 5)]
    assert 0.3 < fitted(kind, shots)([2e6])[0] < 3


def test_quantiles_make_any_distribution_uniform():
    values = np.random.default_rng(0).lognormal(45, 2, 200)
    ranks = fitted("quantile", [shot(values)])(np.sort(values))
    np.testing.assert_allclose(ranks, np.linspace(-(3**0.5), 3**0.5, 200), atol=0.05)


@pytest.mark.parametrize("steps", [255, 256, 512])
def test_every_channel_of_a_profile_counts(steps):
    values = np.tile(np.arange(32, dtype="f4"), (steps, 1))
    profile = Shot(ShotId("jet", 1), Label(), np.arange(steps), values, np.zeros((steps, 1), bool))
    scaling = fit_normaliser(NormaliserSettings(), [Signal("te", "", 32)], [profile]).pooled
    assert scaling.centre[0] == pytest.approx(15.5, abs=2)


def test_held_values_do_not_count():
    stuck = shot([1, 3] + [3] * 50, missing=[False] * 2 + [True] * 50)
    assert fitted("meanvar", [stuck])([2, 3]).tolist() == [0, 1]


def test_each_machine_has_its_own_statistics_and_a_new_one_gets_the_pooled():
    normalise = fitted("meanvar", [shot([0, 2], "jet"), shot([10, 16], "d3d")])
    assert [normalise([7], machine)[0] for machine in ("jet", "d3d", "iter")] == [6, -2, 0]


def test_keys_of_another_type_are_named():
    keys = {"window": 5, "clip": 3, "mark_missing": False}
    assert unused_keys(NormaliserSettings(**keys)) == ["data.normaliser.window"]
    assert unused_keys(NormaliserSettings(**keys, type="averagevar")) == []


def test_gaps_are_flagged_beside_the_values():
    normaliser = fit_normaliser(NormaliserSettings(type="var"), [Signal("x")], [shot([0, 2])])
    assert normaliser(shot([np.nan, 3])).tolist() == [[0, 1], [3, 0]]


def test_bands_average_neighbouring_channels_and_leave_out_dead_ones():
    values = np.array([[5, 1, 3, 10, 20], [7, np.nan, 6, 30, np.inf]], np.float32)
    profile = Shot(ShotId("jet", 1), Label(), np.arange(2), values, np.zeros((2, 2), bool))
    settings = NormaliserSettings(type="var", bands=2, changes=(1,), mark_missing=False)
    normaliser = fit_normaliser(settings, [Signal("x"), Signal("te", "", 4)], [profile, profile])
    assert normaliser.inputs == (1, 2, 1, 2)
    unscaled = normaliser(profile)[:, :3] / np.repeat(normaliser.pooled.gain[:2], [1, 2])[None]
    np.testing.assert_allclose(unscaled, [[5, 2, 15], [7, 6, 30]], rtol=1e-6)


def test_changes_follow_the_signal_and_are_zero_until_their_span_has_passed():
    settings = NormaliserSettings(type="var", changes=(1, 2), mark_missing=False)
    normaliser = fit_normaliser(settings, [Signal("x")], [shot([0, 2, 6, 7])])
    unscaled = normaliser(shot([np.nan, 1, 3, 8])) / np.array([normaliser.pooled.gain])
    np.testing.assert_allclose(unscaled, [[0, 0, 0], [1, 0, 0], [3, 2, 0], [8, 5, 7]], rtol=1e-6)


@given(st.sampled_from(TYPES), st.lists(st.floats(width=32), min_size=2), st.integers(1, 20))
def test_inputs_are_finite_and_depend_on_nothing_later(kind, values, kept):
    settings = NormaliserSettings(type=kind, changes=(1, 3))
    normaliser = fit_normaliser(settings, [Signal("x")], [shot([0, 1, 5, 4, 9, 7])])
    whole = normaliser(shot(values))
    assert np.isfinite(whole).all()
    np.testing.assert_array_equal(normaliser(shot(values[:kept])), whole[:kept])


def test_the_robust_transform_is_arcsinh_to_rounding_over_all_of_float32():
    sizes = np.r_[0, np.geomspace(1e-40, 3e38, 5000), np.inf, np.nan].astype(np.float32)
    x = np.c_[sizes, -sizes]
    found = METHODS["robust"](NormaliserSettings(), (1, 1)).transform(x.copy(), ())
    np.testing.assert_allclose(found, np.arcsinh(x.astype(np.float64)), rtol=4e-7, atol=2e-7)


@pytest.mark.parametrize("method", TYPES)
def test_the_pieces_in_which_a_long_shot_is_normalised_do_not_show(method, monkeypatch):
    values = np.random.default_rng(0).normal(size=700).cumsum()
    values[[0, 255, 256]] = np.nan
    settings = NormaliserSettings(type=method, changes=(1, 300))
    normaliser = fit_normaliser(settings, [Signal("x")], [shot(values)])
    whole = normaliser(shot(values))
    monkeypatch.setattr("frnn.preprocess.normalise._VALUES_AT_ONCE", 1)
    np.testing.assert_array_equal(normaliser(shot(values)), whole)


@pytest.mark.parametrize("stride", [1, 2, 3, 7, 40])
def test_changes_at_a_stride_are_differences_from_the_steps_between(stride):
    values, spans = np.random.default_rng(0).normal(size=(20, 2)), (1, 6, 19, 25)
    earlier = [np.r_[np.full((span, 2), np.nan), values][:20] for span in spans]
    expected = np.hstack([values, *(values - one for one in earlier)])[::stride]
    np.testing.assert_array_equal(with_changes(values, spans)[::stride], expected)
    steps = np.arange(0, len(values), stride)
    np.testing.assert_array_equal(with_changes_at(values, spans, steps), expected)


@pytest.mark.parametrize("method", ["robust", "quantile"])
def test_a_sample_of_a_long_shots_steps_gives_nearly_the_same_statistics(method, monkeypatch):
    rng = np.random.default_rng(0)
    held = np.arange(5000) % 4 == 0
    shots = [shot(np.where(held, 99, rng.normal(3, 2, 5000)), missing=held) for _ in range(40)]
    settings = NormaliserSettings(type=method, changes=(4, 300))
    sampled = fit_normaliser(settings, [Signal("x")], shots).pooled
    monkeypatch.setattr("frnn.preprocess.normaliser_types._LONG_SHOT", 5000)
    whole = fit_normaliser(settings, [Signal("x")], shots).pooled
    np.testing.assert_allclose(sampled.centre, whole.centre, atol=0.15)
    np.testing.assert_allclose(sampled.gain, whole.gain, rtol=0.05)


@pytest.mark.parametrize(("steps", "channels"), [(5000, 1), (1000, 7), (5000, 7)])
def test_robust_statistics_are_of_256_measured_values_taken_in_order_of_time(steps, channels):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(steps, channels)) + np.arange(channels)[None]).astype(np.float32)
    held = rng.random((steps, 1)) < 0.9
    one = Shot(ShotId("a", 1), Label(), np.arange(steps) * 1e-3, values, held)
    fitted = fit_normaliser(NormaliserSettings(), [Signal("x", channels=channels)], [one])
    measured = values[~held[:, 0]].ravel()
    if len(measured) > 256:
        measured = measured[(np.arange(256) * (5**0.5 - 1) / 2 % 1 * len(measured)).astype(int)]
    assert fitted.pooled.centre == (np.median(measured.astype(float)),)
