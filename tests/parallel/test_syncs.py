"""Each way of synchronising under real ranks, with arithmetic in the place of a network."""

import json

import numpy as np
import pytest
from pydantic import ValidationError

from frnn.config import ParallelSettings
from tests.ranks import run_script

PATCHES, SHARES = 11, [0.5, 0.3, 0.2]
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

# A step halves the weights' distance to a point of the rank's own, all of it on a tiny scale.
SCRIPT = """
    import json, sys
    import jax, numpy as np
    from mpi4py import MPI
    from frnn.parallel import world as module
    from frnn.hardware.devices import first_replica, replicate
    from frnn.parallel.ranks import claim_devices, make_sync
    from frnn.parallel.settings import ParallelSettings
    from frnn.parallel.sync import Terms, Verdict
    from frnn.primitives.stopwatch import Stopwatch

    cases, patches, shares = json.loads(sys.argv[1])
    with module.join_world() as world:
        devices, results = claim_devices(world), {}

        def epoch(keys, pause_at):
            terms = Terms(
                ParallelSettings(**keys), world, devices, patches, shares[world.rank], Stopwatch()
            )
            start = {"w": np.zeros(2, "f4")}
            sync, weights, steps = make_sync(terms, start), replicate(start, devices), 0
            pauses = 0
            sync.begin()
            while True:
                steps += 1
                own = (first_replica(weights)["w"] + np.float32(1e-9 * (world.rank + 1))) / 2
                pause = steps >= pause_at and world.rank == 1
                weights, verdict = sync.after_step(replicate({"w": own}, devices), pause)
                if verdict == Verdict.EPOCH_OVER:
                    return [1e9 * float(first_replica(weights)["w"][0]), steps, pauses]
                if verdict == Verdict.PAUSE:  # go on as a new job would
                    agreed, departure = sync.agreed(weights), sync.departure(weights)
                    sync, done = make_sync(terms, agreed), sync.done
                    weights, sync.done = sync.restore(replicate(agreed, devices), departure), done
                    sync.begin()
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
    output = run_script(3, SCRIPT, json.dumps([CASES, PATCHES, SHARES]))
    return {name: np.array(result) for name, result in json.loads(output).items()}


def by_hand(every=1, overlap=False, **_):
    own, common, late = np.zeros(3), 0.0, np.zeros(3)
    for step in range(1, PATCHES + 1):
        own = (own + np.array([1, 2, 3])) / 2
        if step == PATCHES or (step % every == 0 and not overlap):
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
    assert (steps == PATCHES).all()
    tolerance = 2e-3 if "half" in name else 1e-6
    assert weights[0, 0] == pytest.approx(by_hand(**CASES[name]), rel=tolerance)
    assert "half" not in name or weights[0, 0] != results["every step"][0, 0, 0]


def test_async_ranks_end_with_the_same_weights_once_the_data_s_worth_has_been_seen(results):
    weights, steps, _ = results["async"].transpose(2, 0, 1)
    assert (weights == weights[0]).all()
    assert ((weights > 1) & (weights < 3)).all()
    seen = np.dot(SHARES, steps)
    assert ((seen > PATCHES - 1e-3) & (seen < PATCHES + 1)).all()


@pytest.mark.parametrize(
    "keys", [{"sync": "gradient", "every": 2}, {"sync": "async", "overlap": True}, {"staleness": 2}]
)
def test_a_key_of_another_mode_is_refused(keys):
    with pytest.raises(ValidationError, match=f"{list(keys)[-1]} is for sync"):
        ParallelSettings(**keys)
