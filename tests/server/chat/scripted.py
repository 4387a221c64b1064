"""A real server whose random model says what a request tells it to.

`custom_params.say` is enforced by a grammar, so the text still comes from the scheduler, token by
token. `custom_params.show_prompt` answers with the prompt's ids, as a refusal.
`custom_params.fail` makes it fail at the first "!" of its reply.
"""

import json
from functools import partial

import treadle


class ScriptedTokenizerManager(treadle.TokenizerManager):
    async def prepare_request(self, request):
        script = request.sampling_params.get("custom_params", {})
        if "show_prompt" in script:
            raise treadle.RequestError(json.dumps(request.input_ids))
        if "say" in script:
            ids = self.tokenizer.encode(script["say"])
            request.grammar_frame = "start: " + " ".join(f"<[{token_id}]>" for token_id in ids)
        return request


class FailingDetokenizerManager(treadle.DetokenizerManager):
    def transform_text(self, request, text):
        if request.custom_params.get("fail") and "!" in text:
            raise RuntimeError("as the script says")
        return text


if __name__ == "__main__":
    treadle.launch_server(
        treadle.ServerArgs.from_argv(),
        init_tokenizer_manager_func=partial(
            treadle.init_tokenizer_manager, tokenizer_manager_class=ScriptedTokenizerManager
        ),
        run_detokenizer_process_func=partial(
            treadle.run_detokenizer_process, detokenizer_manager_class=FailingDetokenizerManager
        ),
    )
