"""Devices and MPI ranks: finding them, sharing them and moving arrays between them."""
