"""The public functions and the public `Run`, which `frnn` itself exports."""
