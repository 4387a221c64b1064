"""A tokenizer manager that refuses prompts with a credential in them, on every API.

python examples/screen_prompts.py MODEL
"""

import re
from functools import partial

from treadle import (
    RequestError,
    ServerArgs,
    TokenizerManager,
    init_tokenizer_manager,
    launch_server,
)

CREDENTIALS = {
    "a private key": re.compile(r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----"),
    "an AWS access key": re.compile(r"\bAKIA[0-9A-Z]{16}\b"),
}


class ScreeningTokenizerManager(TokenizerManager):
    async def prepare_request(self, request):
        text = self.prompt_text(request)  # also for chats and token ids
        for name, pattern in CREDENTIALS.items():
            if pattern.search(text):
                raise RequestError(f"the prompt holds {name}", code="credential_in_prompt")
        return request


if __name__ == "__main__":
    launch_server(
        ServerArgs.from_argv(),
        init_tokenizer_manager_func=partial(
            init_tokenizer_manager, tokenizer_manager_class=ScreeningTokenizerManager
        ),
    )
