"""Small chat templates in the manner of each family, a tool, and tokenizers with their markers."""

import shutil

import tokenizers

from tests.servers import REAL_MODEL
from treadle.checkpoint.model_files import fetch_metadata

WEATHER = {
    "name": "get_weather",
    "description": "The weather in a <city>, in °C.",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer"},
            "unit": {"type": "string", "enum": ["C", "F"]},
        },
        "required": ["city"],
    },
}

_CHATML = """
{%- if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{%- for m in messages %}<|im_start|>{{ m.role }}
{% if m.reasoning_content %}<think>
{{ m.reasoning_content }}
</think>

{% endif %}{{ m.content }}
{%- for c in m.tool_calls %}{% set f = c.function %}CALL{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if enable_thinking is true %}<think>
{% elif enable_thinking is false %}<think></think>
{% endif %}{% endif %}"""

HERMES = _CHATML.replace(
    "CALL",
    '<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>',
)
QWEN_XML = _CHATML.replace(
    "CALL",
    "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments | items %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
)
UNKNOWN_CALLS = _CHATML.replace("CALL", "call:{{ f.name }}({{ f.arguments }})")

# One call per turn, and no text beside it.
LLAMA3 = """{{ bos_token }}
{%- if tools %}{{ tools | tojson(indent=4) }}{% endif %}
{%- for m in messages %}[{{ m.role }}]
{%- if 'tool_calls' in m %}
{%- if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{%- set f = m.tool_calls[0].function -%}
{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}
{%- else %}{{ m.content | trim }}{% endif %}{{ eos_token }}
{%- endfor %}
{%- if add_generation_prompt %}[assistant]{% endif %}"""

# One system message, a strict order of roles, no empty reply, and ids of nine characters.
_MISTRAL = """{{ bos_token }}
{%- if tools %}[AVAILABLE_TOOLS]{{ tools | tojson }}{% endif %}
{%- for m in messages %}
{%- set before = loop.previtem.role if loop.previtem else '' %}
{%- if m.role == 'system' and before or m.role == 'user' and before in ['user', 'tool'] %}
{{- raise_exception(m.role + ' may not follow ' + before) }}
{%- elif m.role == 'assistant' and not m.content and not m.tool_calls %}
{{- raise_exception('a reply may not be empty') }}
{%- elif m.role == 'tool' and m.tool_call_id | length != 9 %}
{{- raise_exception('ids have nine characters') }}
{%- endif %}[{{ m.role }}]{{ m.content }}CALLS
{%- endfor %}"""
MISTRAL = _MISTRAL.replace(
    "CALLS",
    "{% for c in m.tool_calls %}"
    "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}",
)
MISTRAL_LIST = _MISTRAL.replace(
    "CALLS",
    "{% if m.tool_calls %}"
    "[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list | tojson }}{% endif %}",
)

# Results stand inside the model's turn, before its text, and the model goes on from there.
GEMMA4 = """{{ bos_token }}
{%- if tools %}<|tool>{{ tools | tojson }}<tool|>{% endif %}
{%- for m in messages if m.role != 'tool' %}<|turn>{{ m.role }}
{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ '{' }}
{%- for k, v in c.function.arguments | dictsort %}{{ k }}:<|"|>{{ v }}<|"|>{% endfor %}}<tool_call|>
{%- endfor %}
{%- for c in m.tool_calls %}{% for r in messages if r.tool_call_id == c.id %}
<|tool_response>{{ r.content }}<tool_response|>{% endfor %}{% endfor %}{{ m.content }}
{%- if not m.tool_calls %}<turn|>{% endif %}
{%- endfor %}
{%- if messages[-1].role == 'tool' %}{{ '<|channel>thought\\n' if enable_thinking }}
{%- elif add_generation_prompt %}<|turn>model
{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}{% endif %}"""

# No system role, no tools, and turns that alternate.
ALTERNATING = """{{ bos_token }}
{%- for m in messages %}
{%- if m.role != ['user', 'assistant'][loop.index0 % 2] %}
{{- raise_exception('roles must alternate') }}
{%- endif %}[{{ m.role }}]{% generation %}{{ m.content }}{% endgeneration %}
{%- endfor %}"""

PARTS_ONLY = """
{%- for m in messages %}[{{ m.role }}]
{%- for part in m.content %}{% if part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}
{%- endfor %}"""

HARMONY_MARKERS = [
    f"<|{word}|>" for word in ("start", "channel", "constrain", "message", "end", "call", "return")
]


def write_tokenizer_with_markers(folder):
    """SmolLM2's, with markers as single tokens: Qwen's not special, Llama's and Mistral's so."""
    source = fetch_metadata(REAL_MODEL)
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    tokenizer.add_special_tokens(["<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]"])
    tokenizer.add_special_tokens(["<|tool_call>", "<tool_call|>", '<|"|>'])
    tokenizer.add_special_tokens(["<|channel>", "<channel|>"])
    tokenizer.add_special_tokens(["<|tool_call|>", "<|tool_call_start|>", "<|tool_call_end|>"])
    tokenizer.add_special_tokens(["[THINK]", "[/THINK]", *HARMONY_MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
    return tokenizer.get_vocab_size()
