"""Timings of the product beside its peers, taken in one run on one device."""
