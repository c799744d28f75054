"""`frnn slurm`: writes batch scripts from a configuration and a site's profile, without JAX."""
