"""Readers of shots, one for each format. `recognise.py` picks the reader by a source's content."""
