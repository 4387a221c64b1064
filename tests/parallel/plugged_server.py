"""A server whose scheduler would make ranks disagree, if more than one of them decided."""

import os
import random
import time
from functools import partial

import treadle


class Fickle(treadle.Scheduler):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        submit = self._runner.submit

        def slow_submit(chunks):  # so that a long stream outlasts any test
            time.sleep(0.003)
            return submit(chunks)

        self._runner.submit = slow_submit

    def check_request(self, request):
        if request.rid == "unwelcome":
            raise treadle.RequestError("not this one")

    def rank_request(self, request):
        return random.random()

    def info(self):
        return super().info() | {"pid": os.getpid()}

    def self_check_during_idle(self):
        super().self_check_during_idle()
        os.write(2, f"idle in {self.ranks}\n".encode())
        if os.environ.get("FAILING_TP_RANK") == str(self.ranks.tp_rank):
            raise treadle.EngineError("the subclass's check has failed")


treadle.launch_server(
    treadle.ServerArgs.from_argv(),
    run_scheduler_process_func=partial(treadle.run_scheduler_process, scheduler_class=Fickle),
)
