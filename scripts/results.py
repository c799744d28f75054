"""Train everything in docs/results.md, and rewrite that page's tables.

    python scripts/results.py DATA [OUT]

DATA is the folder of measured shots that docs/development.md describes. Runs go to OUT, by default
runs/results, where those that have finished are not trained again.
"""

import multiprocessing
import os
import re
import sys
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import frnn

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/results.md"
METRICS = ("auc", "strict_auc", "tpr_at_5pct_fpr")
FEW_SHOTS = 20

# The configuration, its overrides and the number of seeds. Others are set against the first.
ON_MAST = {
    "forest": ("mast-plain", {"model.type": "forest", "target.warning": 0.13}, 3),
    "best": ("mast", {}, 3),
    **{name: ("mast-plain", {"model.type": name}, 1) for name in ("lstm", "gru", "lru")},
    "tcn": ("mast-plain", {"model.type": "tcn", "model.layers": 4}, 1),
    "boosting": ("mast-plain", {"model.type": "boosting", "target.warning": 0.13}, 1),
    **{
        name: ("mast-plain", {"model.type": name}, 1)
        for name in ("neighbours", "mlp", "svm", "threshold")
    },
}
# From, to, the configuration and its overrides.
ACROSS = [
    ("mast", "cmod", "across", {}),
    ("cmod", "mast", "across", {}),
    ("simulated-large", "simulated-small", "demo", {"data.recipe": "simulated"}),
    ("simulated-small", "simulated-large", "demo", {"data.recipe": "simulated"}),
]
ON_SIMULATION = {"svm": {"model.type": "svm"}, "lstm": {}}

Job = partial[Any]


def main(data: Path, out: Path) -> None:
    make_stores(data, out)
    jobs = [*mast_jobs(data, out), *across_jobs(out), *simulation_jobs(out)]
    run_all(jobs)
    simulated = [out / f"simulated-{name}" for name in ON_SIMULATION]
    frnn.compare(*reversed(simulated), out=out / "simulated.html")
    tables = {
        "mast": comparison(out / name for name in ON_MAST),
        "across": across_table(out),
        "simulated": comparison(simulated),
    }
    page = PAGE.read_text()
    for name, table in tables.items():
        page = re.sub(rf"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\1{table}\2", page, flags=re.S)
    PAGE.write_text(page)


def run_all(jobs: Iterable[Job]) -> None:
    os.environ.update(PJRT_NPROC="1", OMP_NUM_THREADS="1")  # one core a job
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(mp_context=context, initializer=end_with_parent) as pool:
        list(pool.map(run, jobs))


def end_with_parent() -> None:
    """An orphan would hold its run's folder, and then wait for ever for another job."""

    def watch() -> None:
        multiprocessing.parent_process().join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def run(job: Job) -> None:
    job()
    print("done:", job.args[1]["out"], flush=True)


def make_stores(data: Path, out: Path) -> None:
    frnn.make_store(data / "mast/shots.parquet", out / "mast.h5", {"recipe": "mast"})
    frnn.make_store(data / "cmod/random100.csv", out / "cmod.h5", {"recipe": "cmod"})
    for machine in ("large", "small"):
        frnn.simulate(1000, out / f"simulated-{machine}.h5", machine=machine, profiles=False)


def mast_jobs(data: Path, out: Path) -> Iterable[Job]:
    given = {"data.source": data / "mast/shots.parquet", "data.split.file": data / "mast/folds.csv"}
    for name, (conf, overrides, seeds) in ON_MAST.items():
        keys = given | overrides | {"out": out / name}
        yield partial(frnn.crossval, ROOT / f"conf/{conf}.yaml", keys, seeds=seeds, quiet=True)


def across_jobs(out: Path) -> Iterable[Job]:
    for home, away, conf, overrides in ACROSS:
        for few in (0, FEW_SHOTS):
            keys = overrides | {
                "data.source": out / f"{home}.h5",
                "data.others": out / f"{away}.h5",
                "data.split.test_machine": away,
                "data.split.few_shots": few,
                "out": out / f"{home}-to-{away}-{few}",
            }
            yield partial(frnn.fit, ROOT / f"conf/{conf}.yaml", keys, quiet=True)


def simulation_jobs(out: Path) -> Iterable[Job]:
    for name, overrides in ON_SIMULATION.items():
        keys = {"data.source": out / "simulated-large.h5", "out": out / f"simulated-{name}"}
        yield partial(frnn.fit, ROOT / "conf/demo.yaml", overrides | keys, quiet=True)


def comparison(runs: Iterable[Path]) -> str:
    def spread(row: Mapping[str, Any], key: str, sign: str = "") -> str:
        return with_interval(row[key], (row[f"{key}_low"], row[f"{key}_high"]), sign)

    first, *_ = rows = frnn.compare(*runs).to_dict("records")
    header = ["Predictor", "`auc`", "`strict_auc`", "Warned at 5%", "Δ `auc`", "Δ `strict_auc`"]
    return markdown(
        [*header, "Tuned: warned, false"],
        [
            [Path(row["name"]).name.removeprefix("simulated-")]
            + [spread(row, key) for key in METRICS]
            + ["" if row is first else spread(row, f"{key}_difference", "+") for key in METRICS[:2]]
            + [f"{row['tpr']:.0%}, {row['fpr']:.1%}"]
            for row in rows
        ],
    )


def across_table(out: Path) -> str:
    rows = []
    for home, away, *_ in ACROSS:
        for few in (0, FEW_SHOTS):
            test = frnn.load_run(out / f"{home}-to-{away}-{few}").metrics["test"]
            areas = [with_interval(test[key], test[f"{key}_interval"]) for key in METRICS[:2]]
            rows.append([home, away, str(few), *areas, f"{test['tpr']:.0%}, {test['fpr']:.1%}"])
    header = ["Trained on", "Tested on", "Its shots in training", "`auc`", "`strict_auc`"]
    return markdown([*header, "Tuned: warned, false"], rows)


def with_interval(value: float, interval: Iterable[float], sign: str = "") -> str:
    low, high = interval
    return f"{value:{sign}.3f} ({low:{sign}.2f} to {high:{sign}.2f})"


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), Path(sys.argv[2] if len(sys.argv) == 3 else "runs/results"))
