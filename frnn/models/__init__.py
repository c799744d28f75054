"""The networks and baselines, and the targets that networks are trained towards."""
