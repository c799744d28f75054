import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from frnn.evaluate import UNARMED, AlarmSettings
from frnn.evaluate import shot_plot as traces
from frnn.evaluate.plots import comparison_figure, warning_figure
from frnn.evaluate.report import typical_shots
from frnn.evaluate.shot_plot import MAX_ROWS, shot_figure
from frnn.primitives.shot import Shot, Signal

ALARM = AlarmSettings()


@given(st.integers(2, 20_000), st.integers(0, 2**16))
def test_thinning_keeps_the_highest_and_the_lowest(steps, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=steps)
    values[rng.integers(steps, size=steps // 2)] = np.nan
    kept = values[traces.extreme_steps(values, bins=100)]
    assert len(kept) <= 202
    assert (np.nanmin(kept), np.nanmax(kept)) == (np.nanmin(values), np.nanmax(values))


def test_a_thinned_profile_keeps_spikes_dips_and_gaps():
    values = np.ones((20_000, 3))
    values[777, 0], values[12_345, 1], values[:1000, 2] = 9, -9, np.nan
    image = traces.extreme_rows(values, bins=100)
    assert image.shape == (100, 3)
    assert (image[3, 0], image[61, 1], np.isnan(image).sum()) == (9, -9, 5)


def test_a_failed_fit_is_off_scale_but_a_growing_mode_is_not():
    calm = np.linspace(1, 2, 1000)
    assert traces.plausible_range(np.append(calm, [1e30, -1e4, np.nan])) == (1, 2)
    assert traces.plausible_range(np.append(calm, np.geomspace(2, 2000, 20))) == (1, 2000)


@pytest.mark.parametrize("level", [0.0, -3.0, 1e20])
def test_a_constant_has_a_range(level):
    low, high = traces.plausible_range(np.full(10, level))
    assert low < level < high


def test_examples_are_the_median_of_each_outcome_in_any_order(spiking):
    caught = [spiking({ahead: 1}, number=ahead) for ahead in (900, 40, 200)]
    missed = [spiking({50: peak / 10}, number=peak) for peak in (4, 1, 2)]
    for shots in (caught + missed, missed[::-1] + caught[::-1]):
        chosen = typical_shots(shots, 0.5, ALARM)
        assert [(r.outcome, r.id.number) for _, r in chosen] == [("caught", 200), ("missed", 2)]


def test_warning_times_accumulate_over_all_disruptions(spiking):
    shots = [spiking(spikes) for spikes in ({0: 1}, {50: 1}, {400: 1}, {})]
    (line,) = warning_figure(shots, 0.5, ALARM).axes[0].lines
    assert line.get_drawstyle() == "steps-pre"
    np.testing.assert_allclose(line.get_xdata()[1:-1], [50, 400])
    assert line.get_ydata().tolist() == [0.5, 0.5, 0.25, 0]


def test_of_many_signals_those_that_moved_before_the_alarm_are_shown(spiking):
    scored = spiking({100: 1})
    signals = [Signal(f"probe {number}") for number in range(90)]
    values = np.zeros((len(scored.time), 90), np.float32)
    values[:100, :80] = 1
    values[-200:, 85] = 1
    shot = Shot(scored.id, scored.label, scored.time, values, np.zeros(values.shape, bool))
    figure = shot_figure(shot, scored, signals, 0.5, ALARM)
    assert len(figure.axes) == 1 + MAX_ROWS
    assert figure.axes[-1].get_title(loc="left") == "probe 85"


def test_unarmed_steps_leave_the_scale_of_the_score_alone(spiking):
    scored = spiking({100: 1} | dict.fromkeys(range(1500, 2001), UNARMED))
    nothing = np.zeros((2001, 1), np.float32)
    shot = Shot(scored.id, scored.label, scored.time, nothing, nothing.astype(bool))
    figure = shot_figure(shot, scored, [Signal("ip")], 0.5, ALARM)
    assert figure.axes[0].get_ylim() == pytest.approx((-0.1, 1.1))


def test_many_predictors_share_a_figure_that_saves_and_shows(spiking, tmp_path):
    shots = [spiking({1500: 2}), spiking({0: 1}, disruptive=False)]
    figure = comparison_figure({f"$run^$ {n}": shots for n in range(9)}, ALARM)
    for suffix, opening in (("pdf", b"%PDF"), ("svg", b"<?xml")):
        figure.savefig(tmp_path / f"roc.{suffix}")
        assert (tmp_path / f"roc.{suffix}").read_bytes().startswith(opening)
    assert figure._repr_png_().startswith(b"\x89PNG")
    legend = figure.axes[0].get_legend()
    assert legend.get_texts()[8].get_text() == "$run^$ 8 (auc 1.000)"
    assert legend.get_window_extent().y1 <= figure.bbox.y1
