"""The recurrent time loop: a portable scan and a fused GPU kernel behind one function."""

from frnn.kernels.lstm import Loop, LstmState, LstmWeights, choose_loop, lstm_layer

__all__ = ["Loop", "LstmState", "LstmWeights", "choose_loop", "lstm_layer"]
