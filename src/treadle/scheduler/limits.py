"""The planned limits, in the terms that the scheduler uses."""

from dataclasses import dataclass
from typing import Self

from treadle.args.server_args import ServerArgs
from treadle.errors import RequestError
from treadle.messages import TokenizedRequest
from treadle.runner.interface import Runner


@dataclass(frozen=True, kw_only=True)
class Limits:
    context: int  # at most the pool, so that a request can always finish alone
    requests: int  # at most `tokens`, so that each can always decode
    tokens: int  # per step, as are the next three
    prompt_tokens: int
    prompt_tokens_beside_decodes: int  # every stream waits for such a step
    free_tokens: int  # up to this size, a step is bound by memory
    draft_row_cost: float
    call_tokens: int  # for one call in a step, which a request that arrives must wait for
    call_tokens_of_many: int  # of one with several replies, whose tokens are also sampled
    call_tokens_beside_others: int
    attention_parity: int
    draft_tokens: int  # per request; 0 is no speculation
    stages: int  # the steps in flight that work at once
    runs_ahead: bool
    pools: bool

    @classmethod
    def of(cls, args: ServerArgs, runner: Runner) -> Self:
        assert args.context_length and args.max_running_requests, "the arguments are not planned"
        ample, given = runner.ample_tokens_per_step, args.chunked_prefill_size or 0
        usual = ample if runner.cache_traits.reads_whole_texts else args.prompt_tokens_per_step
        prompt_tokens = min(given or usual, args.max_tokens)
        return cls(
            context=args.context_length,
            requests=args.max_running_requests,
            tokens=args.max_tokens,
            prompt_tokens=prompt_tokens,
            prompt_tokens_beside_decodes=min(given or ample, prompt_tokens),
            free_tokens=min(runner.free_tokens_per_step, args.max_tokens),
            call_tokens=max(6 * ample, given),
            call_tokens_of_many=max(3 * ample, given),
            call_tokens_beside_others=max(3 * ample // 8, given),
            attention_parity=runner.attention_parity,
            draft_tokens=args.speculative_num_draft_tokens if args.speculates else 0,
            draft_row_cost=runner.draft_row_cost,
            stages=1 if runner.runs_ahead else runner.max_steps_in_flight,
            runs_ahead=runner.runs_ahead,
            pools=runner.cache_traits.pools,
        )

    def check_prompt(self, request: TokenizedRequest) -> None:
        """Workers check this first, but one that a plug-in changed must not jam the queue."""
        if not 0 < (length := len(request.input_ids)) <= self.context:
            raise RequestError(f"the prompt must have 1 to {self.context} tokens, not {length}")
        if bool(request.pooling) != self.pools:
            raise RequestError(f"this model {'does not generate' if self.pools else 'generates'}")
        if request.pooling and not 0 <= request.pooling.first_pooled < length:
            raise RequestError("the text has no token after its prompt")


def check_queue_room(limit: int, waiting: int, new: int, free_slots: int) -> None:
    if waiting >= limit or waiting + new > limit + free_slots:
        raise RequestError(
            f"the queue is full: {waiting} waiting and {new} new requests "
            f"under --max-queued-requests {limit}",
            status=503,
        )
