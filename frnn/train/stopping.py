"""Which epoch is best, and when to stop: functions of the validation history alone."""

from collections.abc import Mapping, Sequence

from frnn.config import TrainingSettings

History = Sequence[Mapping[str, float]]


def best_epoch(history: History, settings: TrainingSettings) -> int:
    """Counted from 1. Areas often tie on few shots; the lower loss then wins."""

    def merit(row: Mapping[str, float]) -> tuple[float, float]:
        auc, strict, loss = (row[f"validation_{name}"] for name in ("auc", "strict_auc", "loss"))
        monitored = {"both": auc + strict, "auc": auc, "strict_auc": strict, "loss": -loss}
        return monitored.get(settings.monitor, row["epoch"]), -loss

    return int(max(history, key=merit)["epoch"])


def is_over(epochs: int, best: int, settings: TrainingSettings) -> bool:
    return epochs >= settings.epochs or epochs - best >= (settings.patience or settings.epochs)
