"""How training speeds up with more workers: measured on real ranks, projected, and emulated."""
