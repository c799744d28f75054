"""Predictors that are no networks, to measure the networks against."""
