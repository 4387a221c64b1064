"""All of llguidance: checking a grammar, compiling it, and each request's token masks.

It runs in processes of its own. It holds the GIL while it reads a vocabulary, so inside the
scheduler it would pause every stream.
"""
