"""Training. Read job.py, loop.py, step.py, state.py, samplers/ and loader.py, in that order.

`python -m frnn.train` is `frnn train`.
"""
