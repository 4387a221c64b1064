"""The main process of a node other than node 0. It has no port, and only keeps its ranks."""

import logging
import queue
from contextlib import suppress

from treadle.args.server_args import ServerArgs
from treadle.launch.hooks import RunSchedulerProcess
from treadle.launch.launcher import launch_other_node
from treadle.launch.supervisor import Supervisor
from treadle.server.lifecycle.signals import StopSignals

logger = logging.getLogger(__name__)


def run_other_node(args: ServerArgs, hook: RunSchedulerProcess, signals: StopSignals) -> None:
    """Return when node 0 stops, or raise the failure of any node."""
    with Supervisor() as supervisor:
        stopped = launch_other_node(args, hook, supervisor)
        events: queue.SimpleQueue[None] = queue.SimpleQueue()  # a signal handler may use it
        stopped.add_done_callback(lambda _: events.put(None))
        supervisor.failure.add_done_callback(lambda _: events.put(None))
        signals.redirect(lambda: events.put(None))
        logger.info("Node %d is ready", args.node_rank)
        events.get()
        if not stopped.done() and not supervisor.failure.done():
            # A service manager signals all nodes at once, and node 0 needs these ranks to drain.
            seconds = args.drain_timeout
            logger.info("Waiting up to %g s for node 0 to stop; signal again to stop now", seconds)
            with suppress(queue.Empty):
                events.get(timeout=seconds)
        if supervisor.failure.done():
            raise supervisor.failure.result()
        logger.info("Stopped")
