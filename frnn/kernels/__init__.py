"""The recurrent time loop: a portable scan and a fused GPU kernel behind one function."""

from frnn.kernels.arrays import LstmState, LstmWeights
from frnn.kernels.build import cache_folder
from frnn.kernels.dropout import drop
from frnn.kernels.lstm import Loop, choose_loop, lstm_layer

__all__ = ["Loop", "LstmState", "LstmWeights", "cache_folder", "choose_loop", "drop", "lstm_layer"]
