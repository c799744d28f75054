import jax
import numpy as np

from frnn.hardware.devices import replicate, spread, total


def test_a_call_on_several_cpu_devices_has_finished_when_it_returns():
    """A long queue of calls that sum over the devices can deadlock XLA."""
    devices = jax.local_devices(backend="cpu")
    assert len(devices) > 1
    step = spread(lambda x: total(x @ x, devices) / len(devices), devices, consumed=(0,))
    x = replicate(np.eye(400, dtype=np.float32), devices)
    for _ in range(50):
        x = step(x)
        assert x.is_ready()
    np.testing.assert_array_equal(np.asarray(x)[0], np.eye(400))
