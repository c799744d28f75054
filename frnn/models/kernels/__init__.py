"""The RNN backends: portable scans and a fused GPU kernel, behind `run_layer` in backend.py."""
