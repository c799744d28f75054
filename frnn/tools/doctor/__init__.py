"""What a node offers and what is wrong with it. Start at `examine.py`."""
