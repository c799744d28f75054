"""Hyperparameter search. To follow a sweep through the code, start at worker.py's `work_on`."""
