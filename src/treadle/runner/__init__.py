"""Runs one step: the forward pass, then sampling."""
