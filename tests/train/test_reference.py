"""The trees that are fitted beside a network."""

import frnn
from tests import synthetic

TREES = {"model.baseline.trees": 10, "alarm.persistence": 0.01}


def fit(source, out, keys):
    return frnn.fit(synthetic.TINY, {"data.source": source, "out": out, **keys}, quiet=True)


def test_the_comparison_equals_that_with_a_run_of_the_trees(shots_csv, tmp_path):
    network = fit(shots_csv, tmp_path / "network", TREES | {"report.baseline": "forest"})
    trees = fit(shots_csv, tmp_path / "trees", TREES | {"model.type": "forest"})
    recorded, table = network.metrics["baseline"], frnn.compare(trees, network)
    for area in ("auc", "strict_auc"):
        assert recorded[area] == trees.metrics["test"][area]
        ends = [table[f"{area}_difference_{end}"][1] for end in ("low", "high")]
        assert recorded["difference"][f"{area}_interval"] == ends
    assert f"forest (auc {recorded['auc']:.3f})" in network.report.read_text()
    assert "than a random forest" in repr(frnn.load_run(network.path))
