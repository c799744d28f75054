"""`mpirun -n N python -m frnn.train SOURCE|CONF [overrides]`."""

from frnn.__main__ import run

run("train")
