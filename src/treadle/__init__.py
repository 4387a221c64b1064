"""Treadle, an LLM serving engine."""
