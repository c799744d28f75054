"""Hyperparameter search. To follow a sweep through the code, start at `job.py`."""
