"""The typed training configuration."""
