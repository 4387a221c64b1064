"""A scheduler that keeps one tenant's backlog from delaying the others.

    python examples/fair_share.py MODEL --tenant-weights '{"paid": 4}'

A request names its tenant in `cache_salt`, which also keeps the tenants' caches apart.
"""

from dataclasses import dataclass, field
from functools import partial

from treadle import ConfigError, Scheduler, ServerArgs, launch_server, run_scheduler_process


@dataclass
class FairShareArgs(ServerArgs):
    tenant_weights: dict[str, float] = field(
        default_factory=dict, metadata={"help": "each tenant's share, as JSON (default: 1 each)"}
    )

    def check(self):
        super().check()
        if not all(weight > 0 for weight in self.tenant_weights.values()):
            raise ConfigError("--tenant-weights must all be above 0")


class FairShareScheduler(Scheduler):
    """A request's rank is the weighted number of tokens that its tenant asked for before it."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.now = 0.0  # the highest rank served; an idle tenant saves up no credit
        self.next_rank = {}  # by tenant
        self.open_ranks = {}  # by request

    def rank_request(self, request):
        tenant = request.cache_salt
        rank = self.open_ranks[request.key] = max(self.now, self.next_rank.get(tenant, 0.0))
        cost = len(request.input_ids) + request.sampling.max_new_tokens
        self.next_rank[tenant] = rank + cost / self.server_args.tenant_weights.get(tenant, 1)
        return rank

    def on_finish(self, request, output_ids, finish):
        rank = self.open_ranks.pop(request.key)
        if output_ids:
            self.now = max(self.now, rank)
        if not self.open_ranks:
            self.next_rank.clear()


if __name__ == "__main__":
    launch_server(
        FairShareArgs.from_argv(),
        run_scheduler_process_func=partial(
            run_scheduler_process, scheduler_class=FairShareScheduler
        ),
    )
