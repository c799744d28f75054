"""The types and helpers that every package uses: shots, errors, settings and safe file writing."""
