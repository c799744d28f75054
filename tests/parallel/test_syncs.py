"""Each way of synchronising under real ranks, with arithmetic in the place of a network."""

import json

import numpy as np
import pytest
from pydantic import ValidationError

from frnn.config import ParallelSettings
from tests.ranks import run_script

UPDATES, SHARES = 11, [0.5, 0.3, 0.2]
CASES = {
    "every step": {},
    "every third": {"every": 3},
    "once": {"every": 11},
    "overlapped": {"overlap": True},
    "overlapped every other": {"overlap": True, "every": 2},
    "half": {"messages": "fp16"},
    "half by hand": {"messages": "fp16"},
    "async": {"sync": "async", "staleness": 1},
}

# An update halves the weights' distance to a point of the rank's own, all of it on a tiny scale.
SCRIPT = """
    import json, sys
    import jax, numpy as np
    from mpi4py import MPI
    from frnn.hardware import world as module
    from frnn.hardware.devices import first_replica, replicate
    from frnn.hardware.devices import claim_devices
    from frnn.train.parallel import make_sync
    from frnn.config import ParallelSettings
    from frnn.train.parallel.sync import SyncSpec, Status
    from frnn.primitives.stopwatch import Stopwatch

    cases, updates, shares = json.loads(sys.argv[1])
    with module.join_world() as world:
        devices, results = claim_devices(world), {}

        def epoch(keys, pause_at):
            spec = SyncSpec(
                ParallelSettings(**keys), world, devices, updates, shares[world.rank], Stopwatch()
            )
            start = {"w": np.zeros(2, "f4")}
            sync, weights, steps = make_sync(spec, start), replicate(start, devices), 0
            pauses = done = 0
            sync.begin(done)
            while True:
                steps += 1
                own = (first_replica(weights)["w"] + np.float32(1e-9 * (world.rank + 1))) / 2
                pause = steps >= pause_at and world.rank == 1
                own = replicate({"w": own}, devices)
                weights, done, status = sync.after_update(own, done, pause)
                if status == Status.EPOCH_OVER:
                    return [1e9 * float(first_replica(weights)["w"][0]), steps, pauses]
                if status == Status.PAUSE:  # go on as a new job would
                    common, local = sync.common_weights(weights), sync.local_state(weights)
                    sync = make_sync(spec, common)
                    weights = sync.restore(replicate(common, devices), local)
                    sync.begin(done)
                    pause_at, pauses = 99, pauses + 1

        for name, keys in cases.items():
            if name == "half by hand":
                module._half_sum.cache_clear()
                MPI.FLOAT16_T = MPI.DATATYPE_NULL
            results[name] = world.gather([epoch(keys, pause_at) for pause_at in (99, 1, 4, 5)])
        if world.is_root:
            print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def results():
    """By case: (ranks, pauses, [final weight, steps taken, pauses])."""
    output = run_script(3, SCRIPT, json.dumps([CASES, UPDATES, SHARES]))
    return {name: np.array(result) for name, result in json.loads(output).items()}


def by_hand(every=1, overlap=False, **_):
    own, common, late = np.zeros(3), 0.0, np.zeros(3)
    for step in range(1, UPDATES + 1):
        own = (own + np.array([1, 2, 3])) / 2
        if step == UPDATES or (step % every == 0 and not overlap):
            own[:] = common = np.dot(SHARES, own)
        elif step % every == 0:  # each swaps its last change for the mean of those
            own += np.dot(SHARES, late) - late
            common += np.dot(SHARES, late)
            late = own - common
    return common


@pytest.mark.parametrize("name", [name for name in CASES if name != "async"])
def test_ranks_end_at_their_weighted_mean_wherever_they_paused(results, name):
    weights, steps, pauses = results[name].transpose(2, 0, 1)
    assert (pauses == [0, 1, 1, 1]).all()
    assert len(np.unique(weights)) == 1
    assert (steps == UPDATES).all()
    tolerance = 2e-3 if "half" in name else 1e-6
    assert weights[0, 0] == pytest.approx(by_hand(**CASES[name]), rel=tolerance)
    assert "half" not in name or weights[0, 0] != results["every step"][0, 0, 0]


def test_async_ranks_end_with_the_same_weights_once_the_data_s_worth_has_been_seen(results):
    weights, steps, _ = results["async"].transpose(2, 0, 1)
    assert (weights == weights[0]).all()
    assert ((weights > 1) & (weights < 3)).all()
    seen = np.dot(SHARES, steps)
    assert ((seen > UPDATES - 1e-3) & (seen < UPDATES + 1)).all()


@pytest.mark.parametrize(
    "keys", [{"sync": "gradient", "every": 2}, {"sync": "async", "overlap": True}, {"staleness": 2}]
)
def test_a_key_of_another_mode_is_refused(keys):
    with pytest.raises(ValidationError, match=f"{list(keys)[-1]} is for sync"):
        ParallelSettings(**keys)
