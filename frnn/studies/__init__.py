"""Studies of runs: cross-validation, sweeps, comparisons, explanations and views."""
