"""One plasma, driven by hand: the physics that a controller would have to rely on."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from frnn.plant import (
    CAUSES,
    MACHINES,
    TICK,
    Action,
    Parameters,
    initial_state,
    observe,
    step,
)
from frnn.plant.equilibrium import Upsets, full_current, greenwald_density, resonant_radius
from frnn.plant.machines import RANGES
from frnn.plant.shots import QUICK_COMPILATION

STEPS = 3000
TIME = TICK * np.arange(STEPS)
STRUCK = 1.5
both_machines = pytest.mark.parametrize("machine", MACHINES)


def typical(machine="large"):
    middles = {name: np.float32(np.mean(span)) for name, span in RANGES.items()}
    return Parameters(MACHINES[machine], **middles)


def integrate(params, actions, upsets, dt):
    def tick(state, given):
        action, upset = given
        state = step(params, state._replace(upsets=upset), action, jax.random.key(0), dt)
        state = state._replace(upsets=upset)
        return state, (state, observe(params, state, 64))

    start = initial_state(params, jax.tree.map(lambda demand: demand[0], actions))
    return jax.lax.scan(tick, start, (actions, upsets))[1]


compiled = jax.jit(integrate, compiler_options=QUICK_COMPILATION)


def drive(params, current=0.85, gas=0.55, heating=0.5, dt=TICK, **upsets):
    """Ramp up in 0.5 s, with no upsets but those given. Demands are shares of the full current,
    of the gas for its Greenwald density and of the full heating, as numbers or one a step."""
    machine, full = params.machine, float(full_current(params))
    up = np.clip(0.2 + 1.6 * dt * np.arange(STEPS), 0, 1)
    full_gas = greenwald_density(machine, full) * machine.volume / machine.particle_time
    actions = Action(up * current * full, up * gas * full_gas, up * heating * machine.max_heating)
    forced = Upsets(*(np.zeros(STEPS) + upsets.get(name, 0) for name in Upsets._fields))
    return jax.device_get(compiled(params, actions, forced, dt))


def pulse(size, length, time=TIME):
    return size * ((time >= STRUCK) & (time < STRUCK + length))


def cause(states):
    return CAUSES[states.cause[-1]]


def end(states):
    return np.argmax(states.disrupted)


@both_machines
def test_a_quiet_plasma_settles_on_the_confinement_scaling(machine):
    params = typical(machine)
    states, signals = drive(params)
    last = {name: values[-1] for name, values in signals.items()}
    size = params.machine
    loss = last["pin"] - last["pradtot"]
    ipb98 = (
        0.0562
        * (last["ip"] / 1e6) ** 0.93
        * params.field**0.15
        * (loss / 1e6) ** -0.69
        * (last["dens"] / 1e19) ** 0.41
        * 2**0.19
        * size.major_radius**1.39
        * size.minor_radius**0.58
        * size.elongation**0.78
    )
    assert cause(states) == ""
    assert last["energy"] / loss == pytest.approx(ipb98, rel=0.02)
    assert abs(last["energydt"]) < 1e-3 * last["pin"]


def test_energydt_integrates_to_the_stored_energy():
    _, signals = drive(typical(), flake=pulse(2, 0.1))
    gained = signals["energy"] - signals["energy"][0]
    integral = TICK * np.cumsum(signals["energydt"])
    np.testing.assert_allclose(integral, gained, atol=0.03 * gained.max())


def test_the_profiles_hold_the_stored_energy_and_the_particles():
    params = typical()
    _, signals = drive(params, barrier=pulse(0.3, 1), flake=pulse(2, 0.1))
    rho = np.linspace(0, 1, 64)[None, :]
    density = signals["edens_profile"].astype(float)
    pressure = 1.602e-19 * density * signals["etemp_profile"]
    energy = 3 * params.machine.volume * np.trapezoid(2 * rho * pressure, rho)
    np.testing.assert_allclose(energy, signals["energy"], rtol=0.03)
    np.testing.assert_allclose(np.trapezoid(2 * rho * density, rho), signals["dens"], rtol=0.03)


@both_machines
def test_rising_gas_disrupts_near_the_greenwald_density(machine):
    params = typical(machine)
    states, _ = drive(params, gas=0.5 + 0.15 * TIME)
    fraction = states.density[-1] / greenwald_density(params.machine, states.current[-1])
    assert cause(states) == "density limit"
    assert 0.9 < fraction < 1.3


@both_machines
@pytest.mark.parametrize(
    ("upset", "size", "length", "expected"),
    [
        ("outgassing", 1.2, 0.5, "density limit"),
        ("sawtooth", 2, 0.1, "locked mode"),
        ("barrier", 1.5, 0.6, "beta limit"),
        ("flake", 8, 0.4, "impurity radiation"),
    ],
)
def test_an_upset_disrupts_in_its_own_way_unless_it_is_brief(
    machine, upset, size, length, expected
):
    states, _ = drive(typical(machine), heating=0.7, **{upset: pulse(size, length)})
    assert cause(states) == expected
    assert 0.05 < TIME[end(states)] - STRUCK < 0.8

    states, signals = drive(typical(machine), heating=0.7, **{upset: pulse(size, length / 20)})
    assert cause(states) == ""
    assert signals["energy"][-1] == pytest.approx(signals["energy"][TIME < STRUCK][-1], rel=0.02)


def test_an_island_slows_and_locks_before_it_shows_outside_the_wall():
    params = typical()
    states, signals = drive(params, heating=0.7, sawtooth=pulse(2, 0.1))
    before = np.searchsorted(TIME, STRUCK) - 1
    slowed = np.argmax((TIME > STRUCK) & (states.rotation < 0.7 * states.rotation[before]))
    assert before < slowed < end(states)
    assert states.rotation[-1] < 0.05 * states.rotation[before]
    assert signals["lm"][slowed] < 2 * signals["lm"][before] < 0.2 * signals["lm"][-1]

    at_q2 = round(63 * float(resonant_radius(params, jax.tree.map(lambda x: x[-1], states))))
    slope = np.abs(np.diff(np.log(signals["etemp_profile"])))[:, at_q2]
    assert slope[-1] < 0.1 * slope[before]


def test_a_cold_edge_peaks_the_current_and_a_cold_core_hollows_the_temperature():
    _, dense = drive(typical(), gas=0.5 + 0.15 * TIME)
    assert dense["li"][-1] > 1.1 * dense["li"][TIME < STRUCK][-1]
    _, dirty = drive(typical(), flake=pulse(8, 0.4))
    assert dirty["etemp_profile"][-1, 0] < 0.6 * dirty["etemp_profile"][-1].max()


@both_machines
@pytest.mark.parametrize("upset", [{"outgassing": pulse(0.8, 0.4)}, {"barrier": pulse(1.2, 0.6)}])
def test_ramping_down_in_time_avoids_a_disruption(machine, upset):
    left_alone, _ = drive(typical(machine), heating=0.7, **upset)
    assert cause(left_alone)

    def ramp_down(start):
        running = np.less(TIME, start)
        current = 0.85 * np.clip(1 - (TIME - start) / 1.5, 0.3, 1)
        heating = np.where(running, 0.7, 0.2)
        return drive(typical(machine), current, 0.55 * running, heating, **upset)[0]

    assert not cause(ramp_down(STRUCK + 0.04))
    assert cause(ramp_down(TIME[end(left_alone)] - 0.004))


def test_a_disrupted_plasma_stays_as_it_was():
    states, _ = drive(typical(), flake=pulse(8, 0.4))
    for history in jax.tree.leaves(states._replace(upsets=None)):
        assert (history[end(states) :] == history[end(states)]).all()


@pytest.mark.parametrize(
    ("upset", "size"), [("outgassing", 1.2), ("sawtooth", 1), ("barrier", 1.5), ("flake", 8)]
)
def test_the_tick_is_short_enough(upset, size):
    def disruption(dt):
        time = dt * np.arange(STEPS)
        states, _ = drive(typical("small"), heating=0.7, dt=dt, **{upset: pulse(size, 1, time)})
        return cause(states), time[end(states)]

    (coarse_cause, coarse), (fine_cause, fine) = disruption(TICK), disruption(0.4 * TICK)
    assert coarse_cause == fine_cause != ""
    assert coarse == pytest.approx(fine, abs=3 * TICK)


demands = st.lists(st.floats(-1, 3), min_size=30, max_size=30).map(lambda x: np.repeat(x, 100))


@given(st.sampled_from(list(MACHINES)), demands, demands, demands)
def test_the_state_stays_physical_under_any_demand(machine, current, gas, heating):
    params = typical(machine)
    states, signals = drive(params, current, gas, heating)
    assert all(np.isfinite(values).all() for values in signals.values())
    assert (states.energy > 0).all()
    assert (states.density > 0).all()
    assert (signals["q95"] > 1.99).all()
    assert states.heating.max() <= 1.0001 * params.machine.max_heating
