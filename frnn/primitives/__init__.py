"""What every other package speaks in: shots, signals, errors, settings and safe files."""
