"""Training. Read job.py, loop.py, step.py, state.py and loader.py, in that order.

`python -m frnn.train` is `frnn train`.
"""
