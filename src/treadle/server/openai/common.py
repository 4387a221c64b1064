"""What OpenAI's routes have in common."""

from treadle.frontend.openai_reply import Json, logprob_entries, new_id

__all__ = ["Json", "logprob_entries", "new_id"]
