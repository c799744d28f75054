from frnn.models.objective import Ranking  # noqa: F401
