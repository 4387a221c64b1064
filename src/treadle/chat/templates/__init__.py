"""From a conversation to a prompt, through the model's chat template."""

from treadle.chat.templates.manager import Prompt, TemplateManager

__all__ = ["Prompt", "TemplateManager"]
