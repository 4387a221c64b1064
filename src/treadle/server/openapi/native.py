"""The request bodies of the native routes."""

from treadle import limits
from treadle.server.openapi import shapes as s
from treadle.server.openapi.shapes import BOOLEAN, NAME, STRING, either, fields, list_of, one_of

_TAGS = {"triggers": ["<"], "structures": [{"begin": "<a>", "schema": {}, "end": "</a>"}]}
_SAMPLING = s.SAMPLING | {
    "top_p": {"type": "number", "exclusiveMinimum": 0, "maximum": 1},
    "max_new_tokens": s.COUNT,
    "min_new_tokens": s.COUNT,
    "n": s.N,
    "sampling_seed": s.SEED,
    "stop": s.STOP,
    "spaces_between_special_tokens": BOOLEAN,
    "stream_interval": s.integer(1),
    "lark": s.GRAMMAR | {"examples": ['start: "yes" | "no"']},
    "structural_tag": {"type": ["object", "string"], "examples": [_TAGS]},
    "grammar_after": s.text(limits.MAX_STOP_CHARS),
}
_PER_PROMPT = {
    "sampling_params": fields(**_SAMPLING) | {"additionalProperties": {"type": "null"}},
    "rid": NAME,
    "return_logprob": BOOLEAN,
    "logprob_start_len": s.integer(-1),
    "top_logprobs_num": s.TOP_LOGPROBS,
    "token_ids_logprob": list_of(s.TOKEN_ID, limits.MAX_LOGPROB_TOKEN_IDS),
    "priority": s.PRIORITY,
    "cache_salt": NAME,
    "extra_key": NAME,
}
_GENERATE = either(
    *(
        fields(
            {prompt: list_of(schema, limits.MAX_SEQUENCES, 1) if is_batch else schema},
            **{key: s.one_or_list(it) if is_batch else it for key, it in _PER_PROMPT.items()},
            stream=BOOLEAN,
            return_text_in_logprobs=BOOLEAN,
        )
        for is_batch in (False, True)
        for prompt, schema in (("text", s.PROMPT_TEXT), ("input_ids", s.PROMPT_IDS))
    )
)
_LABELS = {"label_token_ids": list_of(s.TOKEN_ID, limits.MAX_LOGPROB_TOKEN_IDS, 1)}
_SCORE = either(
    *(
        fields(
            {"query": query, "items": items} | _LABELS, apply_softmax=BOOLEAN, item_first=BOOLEAN
        )
        for query, items in (
            (STRING, s.one_or_list(STRING)),
            (list_of(s.TOKEN_ID), list_of(list_of(s.TOKEN_ID), limits.MAX_SEQUENCES, 1)),
        )
    )
)
_TOKENIZE = fields({"prompt": s.one_or_list(STRING, least=0)}, add_special_tokens=BOOLEAN)
_DETOKENIZE = fields(
    {"tokens": s.one_or_list(list_of(s.TOKEN_ID), least=0)}, skip_special_tokens=BOOLEAN
)

BODIES = {
    "/generate": _GENERATE,
    "/v1/score": _SCORE,
    **dict.fromkeys(("/tokenize", "/v1/tokenize"), _TOKENIZE),
    **dict.fromkeys(("/detokenize", "/v1/detokenize"), _DETOKENIZE),
    "/abort_request": fields(rid=STRING, abort_all=BOOLEAN)
    | either({"required": ["rid"]}, {"required": ["abort_all"]}),
    "/pause_generation": fields(mode=one_of("abort", "retract", "in_place")),
    "/update_weights_from_disk": fields(
        {"model_path": s.text(least=1)},
        load_format=one_of("auto", "safetensors"),
        weight_version=NAME,
        abort_all_requests=BOOLEAN,
        flush_cache=BOOLEAN | {"enum": [True]},
    ),
}
