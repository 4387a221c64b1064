"""Reasoning and tool calls: reading them from a reply, and holding a reply to their form."""
