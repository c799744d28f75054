"""Batch scripts for Slurm, from a configuration and a site's profile. Nothing here loads JAX."""
