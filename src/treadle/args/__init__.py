"""Flags, config files and the addresses of an engine's processes."""
