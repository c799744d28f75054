import contextlib
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from frnn.config import Config
from frnn.primitives.errors import InputError
from frnn.primitives.settings import load_settings
from frnn.primitives.yaml_file import parse_yaml

ROOT = Path(__file__).parents[1]
TRAINING = [
    path for path in sorted(ROOT.glob("conf/*.yaml")) if path.stem not in ("sweep", "control")
]


@pytest.fixture
def load(tmp_path):
    def load(text="", *overrides, encoding="utf-8"):
        (tmp_path / "conf.yaml").write_bytes(text.encode(encoding))
        return load_settings(Config, tmp_path / "conf.yaml", overrides)

    return load


@pytest.mark.parametrize("path", TRAINING, ids=lambda path: path.name)
def test_the_shipped_configurations_load_and_survive_being_written_out(path, load):
    config = load_settings(Config, path)
    assert load(config.as_yaml()) == config


def test_overrides_win_and_are_typed(load):
    config = load(
        "training: {epochs: 5, batch: 7}",
        *("training.epochs=9", "optimiser.clip=null", "data.signals=[ip, no]", "parallel.every=4"),
        "out=2024 #1: a=b",
    )
    assert (config.training.epochs, config.training.batch, config.parallel.every) == (9, 7, 4)
    assert (config.optimiser.clip, list(config.data.signals)) == (None, ["ip", "no"])
    assert config.out == Path("2024 #1: a=b")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_yaml_is_read_as_people_mean_it(load, encoding):
    text = "# µs\r\nseed: 010\r\nmodel:\r\noptimiser:\r\n  learning_rate: 1e-3\r\n"
    config = load(text, encoding=encoding)
    assert (config.seed, config.optimiser.learning_rate, config.model.width) == (10, 1e-3, 200)


def test_the_target_warns_as_early_as_an_alarm_may_unless_told_otherwise(load):
    assert load("alarm: {max_warning: 0.2}").target.warning == 0.2
    assert load("alarm: {max_warning: 0.2}", "target.warning=0.1").target.warning == 0.1


def test_a_source_is_found_beside_the_file_that_names_it(load, tmp_path):
    (tmp_path / "shots.csv").touch()
    assert load("data: {source: shots.csv}").data.source == tmp_path / "shots.csv"
    assert load("", "data.source=shots.csv").data.source == Path("shots.csv")


@pytest.mark.parametrize(
    ("text", "override", "message"),
    [
        ("seed: 1\ntraining:\n  epoch: 3", None, r"conf.yaml:3: training.epoch: .*mean 'epochs'"),
        ("", "trainig.epochs=3", "did you mean 'training.epochs'"),
        ("", "epochs=3", "did you mean 'training.epochs'"),
        ("", "data.signals.ip.latncy=1", "did you mean 'latency'"),
        ("", "model.zzz=1", "the keys here are type, layers"),
        ("", "training.precision=fp8", "'fp16' or 'bf16', not 'fp8'"),
        ("", "training.epochs=0", "training.epochs: should be greater"),
        ("", "optimiser.learning_rate=nan", "finite"),
        ("", "parallel.every=0", "number of updates"),
        ("", "data.split.test=0.9", "no shots to train on"),
        ("", "target.ignore_last=2", "less than target.warning"),
        ("", "training.epochs", "dotted.key=value"),
        ("model: 3", None, "conf.yaml:1: model: should be a section"),
        ("seed: 1\nseed: 2", None, "conf.yaml:2: 'seed' is given twice"),
        ("model:\n\twidth: 3", None, "conf.yaml:2: is not valid YAML"),
        ("- a list", None, "key: value"),
        ("seed: !!python/object/apply:os.getpid []", None, "not supported"),
        ("a: " + "[" * 5000, None, "nested over"),
        ("a: &a [*a]", None, "nested over"),
    ],
)
def test_a_mistake_is_named_with_its_place(load, text, override, message):
    with pytest.raises(InputError, match=message):
        load(text, *filter(None, [override]))


def test_aliases_and_merges_work_but_cannot_explode(load):
    text = "data:\n  signals:\n    a: &a {latency: 1, scale: 2}\n    b: {<<: *a, scale: 3}"
    signal = load(text).data.signals["b"]
    assert (signal.latency, signal.scale) == (1, 3)
    laughs = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
    with pytest.raises(InputError, match="expands to over"):
        load(laughs)


@given(st.text("ab:-[]{}&*!<>|?#,'\"\\%\n\t U01", max_size=30))
def test_any_text_is_read_or_refused_plainly(text):
    with contextlib.suppress(InputError):
        assert isinstance(parse_yaml(text, "fuzz").values, dict | list | str | None)
