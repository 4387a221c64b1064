"""Limits and memory, settled before any weights load."""
