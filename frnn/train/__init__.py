"""The one training loop. `python -m frnn.train` is `frnn train`."""
