"""The command on bad input, and on a folder that a release wrote. Nothing is trained here."""

import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest

from frnn.control.export import controller_step
from frnn.control.folder import ControlFolder
from frnn.control.metrics import CAUTION

CONF = Path(__file__).parents[2] / "conf/control.yaml"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*") if path.is_file()}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("policy.update=3", "did you mean 'updates'"),
        ("machine=JET", "large or small"),
        ("limits.delay=-1", "limits.delay"),
        ("test.shifts.odd.beta_limt=0.9", "did you mean 'beta_limit'"),
        ("predictor=nowhere", "is not a run"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(command, tmp_path, override, message):
    status, _, errors = command("control", CONF, f"out={tmp_path / 'out'}", override)
    assert status == 2
    assert message in errors
    assert not (tmp_path / "out").exists()


def test_a_folder_of_something_else_is_left_alone(command, tmp_path):
    (tmp_path / "metrics.json").write_text("mine")
    status, _, errors = command("control", CONF, f"out={tmp_path}")
    assert (status, (tmp_path / "metrics.json").read_text()) == (2, "mine")
    assert "is not a control job" in errors


def test_a_finished_folder_prints_its_result_wherever_it_is(command, released):
    before = contents(released)
    status, printed, _ = command("control", released / "config.yaml")
    assert status == 0
    assert CAUTION in printed
    assert str(released / "report.html") in printed
    metrics = json.loads(command("control", released / "config.yaml", "--json")[1])
    for name in ("policy", "none", "ramp_down", "rule"):
        assert f"{metrics[name]['disruption_rate']:.1%}" in printed
        assert f"{metrics[name]['performance']:.2f}" in printed
    assert contents(released) == before
    assert set(ControlFolder(released).read_references()) == {"ramp_down", "rule"}


def test_another_configuration_and_a_second_job_are_refused(command, released):
    before = contents(released)
    status, _, errors = command("control", released / "config.yaml", "limits.delay=0.05")
    assert status == 2
    assert "limits.delay was 0.01, and is now 0.05" in errors
    with ControlFolder(released).claim():
        assert "another job" in command("control", released / "config.yaml")[2]
    assert contents(released) == before


@pytest.mark.parametrize("file", ["control.json", "metrics.json"])
def test_a_later_format_is_refused(command, released, file):
    values = json.loads((released / file).read_text())
    (released / file).write_text(json.dumps(values | {"version": 99}))
    status, _, errors = command("control", released / "config.yaml")
    assert status == 2
    assert "upgrade frnn" in errors


def test_an_unfinished_folder_is_not_exported(command, released, tmp_path):
    shutil.move(released / "metrics.json", tmp_path)
    status, _, errors = command("export", released, "--out", tmp_path / "c")
    assert status == 2
    assert "has not finished" in errors


def test_a_released_policy_commands_what_it_did(released):
    step = controller_step(ControlFolder(released))
    with np.load(released.parent / "expected.npz") as saved:
        inputs, expected = {port.name: saved[port.name] for port in step.inputs}, saved["command"]
    found = jax.lax.scan(step.function, step.state, inputs)[1]["command"]
    assert abs(expected - inputs["programme"]).max() > 0.05
    np.testing.assert_allclose(found, expected, atol=1e-4)
