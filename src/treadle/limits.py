"""How much one request may ask for. `docs/native-api.md` states the same figures."""

MAX_BODY_BYTES = 16 * 2**20
MAX_JSON_DEPTH = 128
MAX_JSON_VALUES = 2**21
MAX_JSON_OBJECTS = 2**18  # strings, keys, lists and objects, which cost more than numbers
MAX_STALL_SECONDS = 300  # in which a client sends none of its body, or reads none of its reply
MAX_SEQUENCES = 16_384  # prompts times `n`
MAX_N = 256
MAX_CALL_TOKENS = 2**22  # in all the prompts of a call
MAX_POOLED_VALUES = 2**23  # texts times the length of a vector
MAX_TEXT_CHARS = 2**20  # that are tokenized of a text to embed, classify or rank
MAX_CUSTOM_BYTES = 4 * 2**20  # `custom_params`, of which each sequence has a copy
MAX_BATCH_BYTES = 64 * 2**20  # each sequence's ids, echo and settings; shared settings count once
MAX_PROMPT_LOGPROBS = 2**22  # scored positions times the entries at each
MAX_OUTPUT_LOGPROBS = 2**21  # generated tokens times the other tokens reported at each
MAX_CHAT_LOGPROBS = 10**6  # the same in a chat, whose entries are larger
MAX_CALL_BIASES = 2**24  # replies times the entries of `logit_bias`, which each running one copies
MAX_TOP_LOGPROBS = 256
MAX_LOGPROB_TOKEN_IDS = 1024
MAX_STOPS = 256
MAX_STOP_REGEXES = 16
MAX_CALL_STOP_REGEXES = 1024  # different ones, in all the prompts of a call
MAX_STOP_CHARS = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_NAME_CHARS = 1024  # `rid`, `cache_salt` and `extra_key`
MAX_NAMESPACE_CHARS = 2**22  # names and descriptions of namespaces, once for each member
MAX_GRAMMAR_CHARS = 2**20
MAX_GRAMMAR_SECONDS = 10
MAX_GRAMMAR_MIB = 1024
MAX_TOKENIZE_CHARS = 2**22  # for `/tokenize`, which no context length bounds
MAX_DETOKENIZE_TOKENS = 2**20

MAX_UNWRITTEN_BYTES = 2**28  # that wait for the prompt cache's disk; more are not kept
