"""Token masks for the requests whose output must follow a grammar.

llguidance runs in a process of its own, which the first grammar starts. It holds the GIL while it
reads a vocabulary, so inside the scheduler it would pause every stream.
"""
