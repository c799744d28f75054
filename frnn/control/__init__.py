"""Closed-loop control of the simulated tokamak. To follow a job, start at job.py."""
