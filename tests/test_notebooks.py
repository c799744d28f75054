import shutil
from pathlib import Path

import nbformat
import pandas as pd
from nbclient import NotebookClient

FOLDER = Path(__file__).parents[1] / "notebooks"
NOTEBOOKS = sorted(FOLDER.glob("*.ipynb"))


def test_notebooks_are_kept_without_outputs_and_use_the_public_api_alone():
    assert len(NOTEBOOKS) == 3
    for path in NOTEBOOKS:
        cells = nbformat.read(path, as_version=4).cells
        assert "simulated" in cells[0].source
        for cell in cells:
            assert not cell.get("outputs")
            assert not any(text in cell.source for text in ("from frnn", "import frnn.", "._"))


def test_notebooks_run_and_save_their_figures_and_tables(tmp_path, monkeypatch):
    """One test, since they share their shots and runs."""
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    shutil.copy(FOLDER / "simulated.yaml", tmp_path)
    for path in NOTEBOOKS:
        notebook = nbformat.read(path, as_version=4)
        NotebookClient(notebook, timeout=600).execute(cwd=str(tmp_path))
        shown = {
            kind
            for cell in notebook.cells
            for output in cell.get("outputs", ())
            for kind in output.get("data", ())
        }
        assert shown & {"image/png", "image/svg+xml"}, path.name

    work = tmp_path / "work"
    for name in ("roc.pdf", "shot.pdf"):
        assert (work / name).read_bytes().startswith(b"%PDF")
    for name in ("warning-times.svg", "alarm.svg", "importance.svg", "models.svg"):
        assert "simulated" in (work / name).read_text()
    for name in ("roc", "operating-points", "alarm", "importance", "machines"):
        assert len(pd.read_csv(work / f"{name}.csv")) >= 4
    models = pd.read_csv(work / "models.csv")
    assert list(models.name) == ["lstm", "svm"]
    assert (models.auc_low > 0.5).all()
    page = (work / "models.html").read_text()
    assert "Beside other predictors" in page
    assert "the same simulated test shots" in page
