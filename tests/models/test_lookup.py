"""Which modules a `model.type` may import. Those made here leave a file when they are imported."""

import subprocess
import sys
from pathlib import Path

import pytest

import frnn
from frnn.models import lookup
from frnn.models.network import network_class
from frnn.primitives.errors import InputError
from tests import synthetic

NETWORK = "import frnn\nclass Net(frnn.Network): ...\n"


@pytest.fixture
def write(tmp_path, monkeypatch):
    """As in a notebook in `here`, with `listed` on PYTHONPATH and `installed` on sys.path."""
    for name in ("here", "listed", "installed"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "listed"))
    folders = [str(tmp_path / name) for name in ("listed", "installed")]
    monkeypatch.setattr(sys, "path", ["", *folders, *sys.path])
    monkeypatch.setattr(lookup, "_approved", set())

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"open('imported', 'w').close()\n{text}")

    yield write
    for name in [name for name in sys.modules if name.partition(".")[0] in ("nets", "parent")]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("name", "files", "cause"),
    [
        ("nets:Net", {"here/nets.py": NETWORK}, "put .*here on PYTHONPATH, or import nets first"),
        ("nets.a.b:Net", {"here/nets/__init__.py": "", "here/nets/a/b.py": NETWORK}, "beside it"),
        ("nets.a:Net", {"listed/nets/a.py": NETWORK, "listed/nets/run.json": ""}, "job's folder"),
        ("nets:Net", {"listed/nets/__init__.py": NETWORK, "listed/nets/sweep.json": ""}, "job's"),
        ("nets:Net", {"listed/nets.py": "import frnn"}, "has no 'Net'"),
        ("nets:Net", {"installed/nets.py": "class Net: ..."}, "a package that imports frnn"),
        ("nets.__main__:Net", {"listed/nets/__main__.py": NETWORK}, "no module"),
        ("nets.absent:Net", {"here/nets/__init__.py": ""}, "no module"),
    ],
)
def test_a_stored_name_imports_nothing_by_surprise(name, files, cause, write):
    write(files)
    with pytest.raises(InputError, match=cause):
        network_class(name)
    assert not Path("imported").exists()


@pytest.mark.parametrize(
    "files",
    [
        {"listed/nets.py": "from parent import Net", "listed/parent.py": NETWORK},
        {"listed/nets.py": NETWORK, "listed/run.json": ""},
        {"installed/nets.py": NETWORK},
        {"installed/nets/__init__.py": "from .a import *", "installed/nets/a.py": NETWORK},
    ],
)
def test_a_stored_name_finds_a_network_on_pythonpath_or_installed(files, write):
    write(files)
    assert network_class("nets:Net").__name__ == "Net"


@pytest.mark.parametrize("consent", ["configuration", "PYTHONPATH", "import"])
def test_the_user_can_consent_to_a_module_in_the_working_folder(consent, write, monkeypatch):
    write({"here/nets.py": NETWORK})
    if consent == "configuration":
        lookup.approve_import("nets:Net", "conf.yaml")
    elif consent == "PYTHONPATH":
        monkeypatch.setenv("PYTHONPATH", ".")
    else:
        __import__("nets")
    assert network_class("nets:Net").__name__ == "Net"


@pytest.mark.parametrize("file", ["job/best.yaml", "job/trials/0/config.yaml"])
def test_a_configuration_in_a_jobs_folder_is_not_the_users_own(file, write):
    write({"here/nets.py": NETWORK, "here/job/sweep.json": ""})
    with pytest.raises(InputError, match="stored file"):
        lookup.approve_import("nets:Net", file)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("absent:Net", "PYTHONPATH"),
        ("os:getpid", "subclass"),
        ("frnn.models.networks.lstm:Lsdm", "has no 'Lsdm'; did you mean 'Lstm'"),
    ],
)
def test_only_a_network_can_be_plugged_in(name, cause, write):
    lookup.approve_import(name)
    with pytest.raises(InputError, match=cause):
        network_class(name)


@pytest.mark.slow
@pytest.mark.parametrize("start", [["-m", "script"], ["script.py"]])
def test_the_folder_that_python_starts_in_is_no_consent(start, tmp_path):
    script = "from frnn.models.lookup import users_module\nusers_module('nets:Net')"
    (tmp_path / "script.py").write_text(script)
    (tmp_path / "nets.py").write_text(NETWORK)
    done = subprocess.run([sys.executable, *start], cwd=tmp_path, capture_output=True, text=True)
    assert "started beside it" in done.stderr


@pytest.mark.slow
def test_a_run_imports_a_module_beside_it_only_with_consent(write, shots_csv, command, monkeypatch):
    write({"here/nets.py": "from frnn.models.networks.gru import Gru as Net"})
    keys = {"data.source": shots_csv, "out": "run", "model.type": "nets:Net", "training.epochs": 1}
    frnn.fit(synthetic.TINY, keys, quiet=True)
    del sys.modules["nets"]  # as in another process
    lookup._approved.clear()
    Path("imported").unlink()
    predict = ["predict", "run", shots_csv, "--out", "scores.csv"]
    for arguments in (predict, ["train", "run/config.yaml"], ["crossval", "run/config.yaml"]):
        status, _, errors = command(*arguments)
        assert (status, "on PYTHONPATH" in errors) == (2, True)
    assert not Path("imported").exists()
    monkeypatch.setenv("PYTHONPATH", ".")
    assert command(*predict)[0] == 0
