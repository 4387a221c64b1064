"""A detokenizer that hides e-mail addresses in replies, streamed or not.

    python examples/redact_output.py MODEL

It changes text only. `output_ids` and logprobs still show the tokens.
"""

import re
import string
from functools import partial

from treadle import DetokenizerManager, ServerArgs, launch_server, run_detokenizer_process

ADDRESS = re.compile(r"[\w.+-]{1,64}@[\w-]+(\.[\w-]+)+", re.ASCII)
ADDRESS_CHARACTERS = string.ascii_letters + string.digits + "_.+-@"


class RedactingDetokenizer(DetokenizerManager):
    def hold_back(self, request, text):
        # The last word may yet grow into an address.
        return len(text) - len(text.rstrip(ADDRESS_CHARACTERS))

    def transform_text(self, request, text):
        return ADDRESS.sub("[address]", text)


if __name__ == "__main__":
    launch_server(
        ServerArgs.from_argv(),
        run_detokenizer_process_func=partial(
            run_detokenizer_process, detokenizer_manager_class=RedactingDetokenizer
        ),
    )
