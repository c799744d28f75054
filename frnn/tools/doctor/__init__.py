"""`frnn doctor`: reports what a node offers and what is wrong with it. Start at `examine.py`."""
