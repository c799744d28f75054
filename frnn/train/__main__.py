"""`mpirun -n N python -m frnn.train CONF [overrides]`."""

import sys

from frnn.cli import main

main(["train", *sys.argv[1:]])
