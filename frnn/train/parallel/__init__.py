"""Ways to keep MPI ranks in step during training, one file each."""
