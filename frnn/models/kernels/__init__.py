"""The RNN backends: portable scans and a fused GPU kernel behind one function."""

from frnn.models.kernels.backend import RnnBackend, choose_backend, run_layer
from frnn.models.kernels.cells import CELLS, GRU, LSTM, LayerState, LayerWeights, as_sums

__all__ = [
    "CELLS",
    "GRU",
    "LSTM",
    "LayerState",
    "LayerWeights",
    "RnnBackend",
    "as_sums",
    "choose_backend",
    "run_layer",
]
