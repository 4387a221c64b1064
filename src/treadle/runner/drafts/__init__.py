"""Drafters that need a model or a grammar, and what all drafters have in common."""
