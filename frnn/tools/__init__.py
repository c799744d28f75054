"""Tools around the core: benchmarks, Slurm jobs, node diagnosis, downloads and conversion."""
