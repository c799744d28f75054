"""Questions that take several runs, or many passes of one: folds, comparisons and explanations."""
