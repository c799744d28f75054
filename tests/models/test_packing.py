"""Packing on a device, here a CPU's, against packing on the host."""

import jax
import numpy as np
import pytest

from frnn.hardware.devices import own_parts
from frnn.models import packing
from frnn.models.packing import DeviceInputs, inputs_for, on_devices
from frnn.preprocess.batches import MASKED, BatchLayout, ShotInputs
from frnn.preprocess.normalise import METHODS, NormaliserSettings, fit_normaliser
from frnn.primitives.shot import Label, Shot, ShotId, Signal

LENGTHS = [31, 7, 22, 1, 40, 9, 12, 18, 26, 33, 5]
SIGNALS = [Signal("density"), Signal("power"), Signal("profile", channels=5)]


def read(index):
    """Two machines take turns. Signals begin late, have gaps, tie and overflow."""
    steps, rng = LENGTHS[index], np.random.default_rng(index)
    values = rng.normal(index // 3 % 2, 1, (steps, 7)).astype(np.float32)
    values[:, 0] *= 1e19
    values[:, 1] = values[:, 1].round().clip(0)
    values[: index % 4, 1:4] = np.nan
    if index == 0:
        values[20:22, 0] = 3e38, -3e38
    label = Label(steps / 1e3) if index % 2 else Label()
    shot = ShotId(f"machine {index // 3 % 2}", index)
    return Shot(shot, label, np.arange(steps) / 1e3, values, rng.random((steps, 3)) < 0.2)


def inputs_of(scratch=None, **keys):
    settings = NormaliserSettings(**{"changes": (1, 8), "bands": 2} | keys)
    normaliser = fit_normaliser(settings, SIGNALS, map(read, range(len(LENGTHS))))
    return ShotInputs(LENGTHS, read, normaliser, scratch)


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    monkeypatch.setattr(packing, "_PLATFORMS", (jax.default_backend(),))
    monkeypatch.setattr(packing, "_FEWEST_VALUES", 1)
    monkeypatch.setattr(packing, "_VALUES_A_PIECE", 1500)


def assert_equal_but_for_rounding(found, expected, tolerance=1e-6):
    size = len(expected.shot)
    assert (found.shot[size:] == MASKED).all()
    assert found.inputs.dtype == expected.inputs.dtype
    np.testing.assert_allclose(found.inputs[:size], expected.inputs, tolerance, tolerance)
    for ours, theirs in zip(found[1:], expected[1:], strict=True):
        np.testing.assert_array_equal(ours[:size], theirs, strict=True)


@pytest.mark.parametrize(
    "keys",
    [
        *({"type": name} for name in METHODS),
        {"changes": (), "bands": None, "mark_missing": False},
        {"changes": (500,), "clip": 1},
    ],
    ids=str,
)
def test_every_normaliser_gives_the_hosts_inputs(keys):
    inputs, devices = inputs_of(**keys), jax.devices()[:1]
    own = inputs_for(devices[0], inputs)
    assert isinstance(own, DeviceInputs) == (keys.get("type") != "averagevar")
    layout = BatchLayout.assign(LENGTHS, workers=1, batch=3, patch_length=8)
    found = own_parts(on_devices([layout.pack_by_shot(0, own, np.float32)], devices))
    expected = layout.pack_by_shot(0, inputs, np.float32)
    assert_equal_but_for_rounding(jax.tree.map(lambda x: x[0], found), expected)


def test_each_device_packs_its_own_patches_and_the_same_bits_to_disk(tmp_path):
    devices, inputs = jax.devices(), inputs_of()
    layout = BatchLayout.assign(LENGTHS, len(devices), batch=2, patch_length=8)

    def pack(worker, inputs):
        return layout.pack_by_patch(layout.schedule(worker), inputs, np.float16)

    packed = [pack(k, inputs_for(device, inputs)) for k, device in enumerate(devices)]
    found = own_parts(on_devices(packed, devices))
    for k, device in enumerate(devices):
        own = jax.tree.map(lambda x, k=k: x[k], found)
        assert_equal_but_for_rounding(own, pack(k, inputs), tolerance=1e-3)
        assert_equal_but_for_rounding(own, pack(k, inputs_for(device, inputs_of(tmp_path))), 0)


@pytest.mark.parametrize(
    ("name", "value"), [("_PLATFORMS", ()), ("_FEWEST_VALUES", 10**6), ("_VALUES_A_PIECE", 1000)]
)
def test_the_host_packs_few_shots_and_those_too_long_for_a_piece(monkeypatch, name, value):
    monkeypatch.setattr(packing, name, value)
    inputs = inputs_of()
    assert inputs_for(jax.devices()[0], inputs) is inputs
