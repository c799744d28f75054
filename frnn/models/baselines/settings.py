"""The `model.baseline` section of a configuration."""

from frnn.primitives.settings import Settings

BASELINES = ("threshold", "svm", "forest", "boosting", "mlp", "neighbours")


class BaselineSettings(Settings):
    pass
