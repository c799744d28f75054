"""Two levels of parallelism: `jax.pmap` over a rank's devices, and MPI across ranks."""
