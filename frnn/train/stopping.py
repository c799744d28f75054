"""Which epoch is best, and when to stop: functions of the validation history alone.

Sweeps call these without loading JAX.
"""

from collections.abc import Mapping, Sequence

from frnn.config import TrainingSettings

History = Sequence[Mapping[str, float]]


def best_epoch(history: History, settings: TrainingSettings) -> int:
    """Epochs count from 1. Areas often tie on few shots, and the lower loss then wins."""

    def objective(row: Mapping[str, float]) -> tuple[float, float]:
        auc, strict, loss = (row[f"validation_{name}"] for name in ("auc", "strict_auc", "loss"))
        monitored = {"both": auc + strict, "auc": auc, "strict_auc": strict, "loss": -loss}
        return monitored.get(settings.monitor, row["epoch"]), -loss

    return int(max(history, key=objective)["epoch"])


def is_over(epochs: int, best: int, settings: TrainingSettings) -> bool:
    return epochs >= settings.epochs or epochs - best >= (settings.patience or settings.epochs)


def has_finished(history: History, settings: TrainingSettings) -> bool:
    return bool(history) and is_over(len(history), best_epoch(history, settings), settings)
