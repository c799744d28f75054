"""The built-in networks, one to a file."""
