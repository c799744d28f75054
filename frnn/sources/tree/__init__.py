"""FRNN's signal tree: `signal_data/<machine>/<signal path>/<shot>.txt`."""

from frnn.sources.tree.reader import SignalTree, open_tree

__all__ = ["SignalTree", "open_tree"]
