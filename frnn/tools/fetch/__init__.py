"""Downloading shots from open archives."""
