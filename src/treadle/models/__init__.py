"""Architectures and checkpoint reading."""
