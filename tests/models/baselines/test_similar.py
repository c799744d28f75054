import jax
import numpy as np
import pytest

from frnn.models.baselines._features import scaled
from frnn.models.baselines.neighbours import similar_moments
from frnn.primitives.errors import InputError


def similar(baseline, weights, inputs, step, count):
    return similar_moments(baseline.task, weights, inputs, step, count, jax.devices())


@pytest.mark.parametrize("index", [4, 5])
def test_a_remembered_moment_finds_itself_first(index, fitted, training):
    shot = training[index]
    table = similar(*fitted("neighbours"), shot.inputs, 20, 3)
    assert list(table) == ["machine", "shot", "time", "time_until_disrupt", "distance"]
    assert len(table) == 3
    lead = shot.lead[20] if index % 2 else np.nan
    np.testing.assert_equal(tuple(table.iloc[0]), (*shot.id, shot.time[20], lead, 0))


def test_each_shot_appears_once_at_its_nearest_moment(fitted, training, unseen):
    baseline, weights = fitted("neighbours")
    moment = scaled(baseline.features(unseen[1].inputs, np.array([25])), weights)
    nearest = {}
    for shot in training:
        rows = baseline.features(shot.inputs, np.flatnonzero(shot.lead > 0.029))
        nearest[shot.id.number] = np.linalg.norm(scaled(rows, weights) - moment, axis=1).min()
    table = similar(baseline, weights, unseen[1].inputs, 25, 1000)
    assert list(table.shot) == sorted(nearest, key=nearest.get)
    np.testing.assert_allclose(table.distance, sorted(nearest.values()), rtol=1e-5)


@pytest.mark.parametrize(
    ("kind", "step", "count", "message"),
    [
        ("forest", 0, 1, "only model.type=neighbours"),
        ("neighbours", -1, 1, "outside the shot"),
        ("neighbours", 1000, 1, "outside the shot"),
        ("neighbours", 0, 0, "at least 1"),
    ],
)
def test_a_question_without_an_answer_is_refused(kind, step, count, message, fitted, unseen):
    with pytest.raises(InputError, match=message):
        similar(*fitted(kind), unseen[0].inputs, step, count)
