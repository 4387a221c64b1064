"""The prompt cache on disk."""
