"""A trained predictor: its scores, its streaming step, and the run folder that holds it."""
