"""One predictor gives one answer, by table, store, stream, replay, C and ONNX."""

import re
from typing import ClassVar

import numpy as np
import pytest

from frnn.evaluate import rules
from frnn.models.settings import BASELINES, NETWORKS
from frnn.models.targets import TARGETS
from frnn.predictor import health, shares, step
from frnn.preprocess import derive, normalise, normaliser_types, prepare
from frnn.preprocess.fast.ops import FAST_OPS
from frnn.primitives.step import Stage
from tests.predictor.routes import Draw, check_replay, check_steps, check_whole_shots, draws, train

QUICK = draws()
WIDER = draws(rounds=2)[len(QUICK) :]


def check(draw, folder, caplog, thorough=False, exported=False, shares=False):
    """Unless `thorough`, one machine streams and the other replays, as each takes a compilation."""
    run, machines = train(draw, folder)
    for k, machine in enumerate(machines):
        spelling = [str, str.upper, str.lower][(draw.seed + k) % 3](machine.name)
        predicted = check_whole_shots(run, machine, spelling, caplog)
        delay, streams = draw.seed % 4 < 2, (draw.seed + k) % 2
        if streams or thorough:
            more = {"exported": exported and streams, "shares": shares and streams}
            check_steps(run, machine, spelling, predicted, delay, caplog, **more)
        if thorough:
            check_steps(run, machine, spelling, predicted, not delay, caplog)
        if not streams or thorough:
            check_replay(run, machine, spelling, predicted, caplog)


@pytest.mark.parametrize("draw", QUICK, ids=str)
def test_all_routes_agree(draw, tmp_path, caplog):
    exported = draw.seed in (1, 8)
    shares = draw.seed == 0 or (draw.model in BASELINES and not exported)
    check(draw, tmp_path, caplog, exported=exported, shares=shares)


@pytest.mark.slow
@pytest.mark.parametrize("draw", WIDER, ids=str)
def test_all_routes_agree_in_more_draws(draw, tmp_path, caplog):
    exported, shares = draw.seed % 2 == 1, draw in WIDER[1 : len(NETWORKS)]
    check(draw, tmp_path, caplog, thorough=True, exported=exported, shares=shares)


@pytest.mark.slow
@pytest.mark.parametrize("method", normaliser_types.METHODS)
def test_changes_are_exported_under_every_normaliser(method, tmp_path, caplog):
    check(Draw(1, "gru", "binary", method, (), (), (1, 4)), tmp_path, caplog, exported=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=pytest.mark.long) for k in (3, 6))])
def test_all_routes_agree_on_every_op_at_the_sources_own_rate(seed, tmp_path, caplog):
    draw = Draw(seed, "gru", "binary", "meanvar", (*FAST_OPS, "difference"), ())
    check(draw, tmp_path, caplog, exported=True)


@pytest.mark.slow
def test_the_anomaly_model_is_exported_with_its_shares(tmp_path, caplog):
    draw = next(draw for draw in QUICK if draw.model == "anomaly")
    check(draw, tmp_path, caplog, exported=True, shares=True)


def test_each_registered_variant_is_drawn():
    assert {draw.model for draw in QUICK} == {*NETWORKS, *BASELINES}
    of_networks = [draw for draw in QUICK if draw.model in NETWORKS]
    assert {draw.target for draw in of_networks} == {*TARGETS}
    assert {draw.normaliser for draw in of_networks if draw.changes} == {*normaliser_types.METHODS}
    assert {op for draw in of_networks for op in draw.ops} == {*derive.OPS}
    assert {rule for draw in of_networks for rule in draw.rules} == {*rules.RULES}


class Square(derive.Op):
    example: ClassVar = {"of": ["ip"]}

    def apply(self, time, *operands):
        return operands[0] ** 2

    def stage(self, xp, channels):
        return Stage((), lambda state, time, x: (state, x.astype(np.float64) ** 2))


class Tanh(normaliser_types.MeanVar):
    def transform(self, x, knots):
        return np.tanh(x)

    def transform_step(self, xp, x, knots):
        return xp.tanh(x)


class Double(rules.Rule):
    example: ClassVar = {"arm_time": 0.13}

    def apply(self, score, shot, dt):
        return 2 * score

    def stage(self, xp, dt):
        return Stage((), lambda state, score, time, held: (state, 2 * score))

    def describe(self):
        return "The score is doubled."


@pytest.fixture(scope="module")
def extended(tmp_path_factory):
    """A run with every op and rule, and a new op, normaliser and rule that were only registered."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(derive.OPS, "square", Square)
        patch.setitem(normaliser_types.METHODS, "tanh", Tanh)
        patch.setattr(rules, "RULES", [Double, *rules.RULES])
        draw = Draw(1, "gru", "binary", "tanh", tuple(derive.OPS), tuple(rules.RULES), (1, 3))
        yield train(draw, tmp_path_factory.mktemp("extended"))


def check_one_machine(extended, caplog, shares=False):
    run, [machine, _] = extended
    predicted = run.predict(run.path.parent / f"{machine.name}.parquet", {"machine": machine.name})
    delay = machine.must_differ(False)
    return check_steps(run, machine, machine.name, predicted, delay, caplog, shares=shares)


def test_a_new_variant_needs_only_to_be_registered(extended, caplog):
    of_networks = [draw for draw in draws() if draw.model in NETWORKS]
    assert any("square" in draw.ops for draw in of_networks)
    assert any(draw.normaliser == "tanh" for draw in of_networks)
    assert any(Double in draw.rules for draw in of_networks)
    assert check_one_machine(extended, caplog) == {*range(len(health.HEALTH))}


def too_large(function):
    return lambda *arguments: 1.05 * function(*arguments)


def a_step_longer(function):
    return lambda self, xp, dt: function(self, xp, dt / 1.4)


def further_back(function):
    return lambda xp, spans, channels: function(xp, [span + 1 for span in spans], channels)


def never_missing(function):
    return lambda series, time, dt, max_age: function(series, time, dt, np.inf)


@pytest.mark.parametrize(
    ("owner", "name", "fault"),
    [
        (step, "calibrate_step", too_large),
        (prepare, "hold", never_missing),
        (derive.Deviation, "stage", lambda function: derive.Mean.stage),
        (Square, "apply", too_large),
        (Tanh, "transform_step", too_large),
        (normalise, "changes_stage", further_back),
        (rules.Persistence, "stage", a_step_longer),
        (health, "_durations", lambda function: lambda *given: 2 * function(*given)),
        (shares.Shares, "apply", too_large),
    ],
)
def test_a_fault_in_one_form_is_found(extended, owner, name, fault, monkeypatch, caplog):
    monkeypatch.setattr(owner, name, fault(getattr(owner, name)))
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_one_machine(extended, caplog, shares=owner is shares.Shares)


def test_a_replay_notices_a_fault_too(extended, monkeypatch, caplog):
    monkeypatch.setattr(Tanh, "transform_step", too_large(Tanh.transform_step))
    extended[0].replay("MAST:1")
    assert re.search("differs from predict: .* one-step form is wrong", caplog.text)
