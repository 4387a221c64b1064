"""The tool-call formats, one file each."""

from treadle.chat.formats.gemma4 import Gemma4
from treadle.chat.formats.granite import Granite
from treadle.chat.formats.harmony import Harmony
from treadle.chat.formats.hermes import Hermes
from treadle.chat.formats.lfm2 import Lfm2
from treadle.chat.formats.llama3 import Llama3
from treadle.chat.formats.mistral import Mistral, MistralList
from treadle.chat.formats.qwen_xml import QwenXml
from treadle.chat.parsers.syntax import MessageFormat
from treadle.chat.parsers.tool_format import ToolFormat

# By the names that `--tool-call-parser` or `--reasoning-parser` takes.
MESSAGE_FORMATS: dict[str, MessageFormat] = dict.fromkeys(
    ("gpt-oss", "openai", "openai_gptoss"), Harmony()
)


def tool_formats(template_source: str) -> dict[str, ToolFormat]:
    """The formats, by the names that `--tool-call-parser` takes."""
    hermes = Hermes()
    return {
        "hermes": hermes,
        "qwen": hermes,
        "qwen25": hermes,
        "qwen3_coder": QwenXml(),
        "gemma4": Gemma4(),
        "granite": Granite(),
        "lfm2": Lfm2(),
        "llama3": Llama3(),
        "mistral": Mistral() if "[ARGS]" in template_source else MistralList(),
    }
