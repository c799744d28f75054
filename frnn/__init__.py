"""Predict tokamak disruptions."""
