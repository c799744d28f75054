from types import SimpleNamespace

import jax
import numpy as np
import pytest

from frnn.config import TrainingSettings
from frnn.models.settings import ModelSettings
from frnn.preprocess.normalise import NormaliserSettings, fit_normaliser
from frnn.preprocess.recipe import ResolvedRecipe
from frnn.primitives.shot import Label, Shot, ShotId, Signal
from frnn.train.augment import SampleWeights, augment, draw_sample_weights

RATIO = {"derive": {"op": "ratio", "of": ["a", "hidden"]}}
RECIPE = ResolvedRecipe(dt=1, signals={"a": {}, "b": {}, "ratio": RATIO, "hidden": {"keep": False}})
SPEC = SimpleNamespace(recipe=RECIPE, causes=("beta",), model=ModelSettings(ensemble=2))
LABELS = [Label(1.0, "beta"), Label(1.0, "other"), Label(), Label(), Label(), Label()]


def drawn(labels=LABELS, peaks=None, **settings):
    return draw_sample_weights(labels, peaks, TrainingSettings(**settings), SPEC, [0])


def test_by_default_all_shots_count_alike_and_no_signal_is_dropped():
    plain = drawn()
    assert plain.weight.tolist() == [1] * 6
    assert plain.cause.tolist() == [0, -1, -1, -1, -1, -1]
    assert not plain.dropped.any()
    assert not plain.offset.any()


def test_balancing_gives_each_class_half_the_weight():
    assert drawn(balance=True).weight.tolist() == [1.5, 1.5, 0.75, 0.75, 0.75, 0.75]


def test_missed_disruptions_and_false_alarms_count_most():
    weight = drawn(peaks=np.array([0.9, 0.1, 0.2, 0.8, 0.1, 0.5]), hard_shots=4).weight
    np.testing.assert_allclose(weight * 2.5, [1, 4, 2, 4, 1, 3], rtol=1e-6)


def test_a_dropped_diagnostic_takes_its_derived_signals_with_it():
    a, b, ratio = drawn(LABELS * 500, signal_dropout=0.2).dropped.T
    assert (a.mean(), b.mean(), ratio.mean()) == pytest.approx((0.2, 0.2, 0.36), abs=0.03)
    assert ratio[a].all()
    assert (a[0] != a[1]).any()


def test_a_dropped_signal_looks_just_like_an_absent_one_and_flags_get_no_noise():
    values = np.random.default_rng(0).normal(5, 2, (400, 3)).astype("f4")
    shot = Shot(ShotId("jet", 1), Label(), np.arange(400.0), values, np.zeros((400, 2), bool))
    normaliser = fit_normaliser(NormaliserSettings(), [Signal("a"), Signal("p", "", 2)], [shot])
    dropped = np.tile([False, True], (400, 1))
    lacking = Shot(shot.id, Label(), shot.time, np.where([0, 1, 1], np.nan, values), dropped)
    settings, key = TrainingSettings(noise=0.5, offset=1), jax.random.key(0)
    per_step = SampleWeights(
        None, None, dropped[:, None, None], offset=np.full((400, 1, 1, 2), 3.0), by_member=None
    )
    seen = augment(normaliser(shot)[:, None], normaliser.inputs, per_step, settings, key)[0, :, 0]
    difference = np.asarray(seen) - normaliser(lacking)
    assert (difference[:, 0].mean(), difference[:, 0].std()) == pytest.approx((3, 0.5), rel=0.1)
    assert not difference[:, 1:].any()


def test_a_dropped_signal_takes_its_changes_with_it_and_an_offset_leaves_them_alone():
    values = np.random.default_rng(0).normal(5, 2, (50, 4)).astype("f4")
    shot = Shot(ShotId("jet", 1), Label(), np.arange(50.0), values, np.zeros((50, 3), bool))
    signals, spans = [Signal("a"), Signal("p", "", 2), Signal("b")], (1, 4)
    normaliser = fit_normaliser(NormaliserSettings(changes=spans), signals, [shot])
    dropped = np.tile([False, False, True], (50, 1))
    lacking = Shot(shot.id, Label(), shot.time, np.where([0, 0, 0, 1], np.nan, values), dropped)
    per_step = SampleWeights(None, None, dropped[:, None, None], np.full((50, 1, 1, 3), 3.0), None)
    settings, key = TrainingSettings(offset=1), jax.random.key(0)
    seen = augment(normaliser(shot)[:, None], normaliser.inputs, per_step, settings, key, spans)
    offset = np.where(np.arange(normaliser.features) < 3, 3, 0)
    np.testing.assert_allclose(seen[0, :, 0], normaliser(lacking) + offset, atol=1e-6)
