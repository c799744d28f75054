import json

import pytest
import typer
from typer.testing import CliRunner

from frnn.cli.data import audit


@pytest.fixture
def command(noise, tmp_path):
    """The output of `frnn audit` on a table in which one signal drops out 100 ms ahead."""
    table = noise()
    table["a"] = table.a.mask(table.lead < 0.1)
    table.drop(columns="lead").to_parquet(tmp_path / "shots.parquet")
    app = typer.Typer()
    app.command()(audit)

    def run(*arguments):
        result = CliRunner().invoke(
            app, [str(tmp_path / "shots.parquet"), *arguments], catch_exceptions=False
        )
        assert result.exit_code == 0
        return result.stdout

    return run


def test_the_text_gives_coverage_findings_and_their_count(command):
    lines = command().splitlines()
    assert lines[0] == "data: 60 shots (30 disruptive, 30 clean)"
    assert ["b", "100%", "0%", "100%", "0%"] in [line.split() for line in lines]
    assert any(line.startswith("leak (gaps): 'a' is missing") for line in lines)
    assert lines[-1] == "found: 1 leak, 0 warnings"


def test_json_stands_alone_and_follows_the_warning_time(command):
    (finding,) = json.loads(command("--json", "alarm.min_warning=0.15"))["findings"]
    assert list(finding) == ["kind", "severity", "message"]
    assert (finding["kind"], finding["severity"]) == ("gaps", "warning")
