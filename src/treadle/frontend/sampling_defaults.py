"""What a request gets for the sampling settings that it leaves unset."""

from typing import Any

from treadle.args.server_args import ServerArgs
from treadle.errors import ConfigError, RequestError
from treadle.frontend.constraints import GRAMMAR_KEYS
from treadle.frontend.inputs import GenerateInput
from treadle.frontend.validation import Validator
from treadle.models.config import ModelConfig

# These change the form of a reply, which a client that did not ask for them could not read.
_PER_REQUEST = (*GRAMMAR_KEYS, "grammar_after", "n")


def sampling_defaults(args: ServerArgs, config: ModelConfig) -> dict[str, Any]:
    """The operator's, over the model's."""
    models = config.sampling_defaults if args.sampling_defaults == "model" else {}
    return models | _preferred(args)


def default_length(args: ServerArgs, usual: int) -> int:
    """For an API that has a `usual` limit of its own, which the operator's replaces."""
    return int(_preferred(args).get("max_new_tokens", usual))


def check_preferred_sampling(args: ServerArgs, config: ModelConfig) -> None:
    """Raise `ConfigError` for what would fail every request."""
    preferred = _preferred(args)
    for key in preferred.keys() & _PER_REQUEST:
        raise ConfigError(f"--preferred-sampling-params cannot hold {key}: set it in each request")
    validator = Validator(
        vocab_size=config.vocab_size,
        context_length=config.max_context_length,
        eos_token_ids=(),
        sampling_defaults={},
    )
    try:
        validator.settings(GenerateInput(sampling_params=preferred))
    except RequestError as error:
        raise ConfigError(f"--preferred-sampling-params: {error.message}") from None


def _preferred(args: ServerArgs) -> dict[str, Any]:
    given = (args.preferred_sampling_params or {}).items()
    # As `sampling_seed`, it would win over a request's `seed`.
    return {"seed" if key == "sampling_seed" else key: it for key, it in given if it is not None}
