"""The one way in which an engine starts, whether under `Engine`, HTTP or gRPC."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from treadle.args.port_args import PortArgs
from treadle.args.server_args import ServerArgs
from treadle.errors import ConfigError, EngineError, TreadleError
from treadle.launch import hooks
from treadle.launch.supervisor import Report, Supervisor
from treadle.models.model_config import fetch_supported_config
from treadle.models.registry import with_registered_models
from treadle.planner.adapters import settle_adapters
from treadle.planner.devices import choose_backend, memory_for_plan
from treadle.planner.plan import make_plan
from treadle.planner.ranks import local_ranks, rank_label
from treadle.telemetry.logs import configure_logging

if TYPE_CHECKING:
    from treadle.chat.templates import TemplateManager
    from treadle.frontend.tokenizer_manager import TokenizerManager
    from treadle.launch.nodes import Nodes

logger = logging.getLogger(__name__)


class Launched(NamedTuple):
    """The planned arguments are `tokenizer_manager.server_args`."""

    tokenizer_manager: TokenizerManager
    template_manager: TemplateManager
    scheduler_infos: list[dict[str, Any]]
    port_args: PortArgs


def launch_subprocesses(
    server_args: ServerArgs,
    init_tokenizer_manager_func: hooks.InitTokenizerManager = hooks.init_tokenizer_manager,
    run_scheduler_process_func: hooks.RunSchedulerProcess = hooks.run_scheduler_process,
    run_detokenizer_process_func: hooks.RunDetokenizerProcess = hooks.run_detokenizer_process,
    *,
    _supervisor: Supervisor | None = None,
    _num_prompts: int | None = None,
    _while_loading: Callable[[ServerArgs, PortArgs], None] | None = None,
) -> Launched:
    """Plan the limits, start the processes and return once the model is loaded.

    The processes end with this one. On failure, none is left.
    """
    if server_args.node_rank:
        raise ConfigError("the front end is on node 0: start other nodes with launch_server")
    supervisor = _supervisor or Supervisor()
    tokenizer_manager = None
    try:
        server_args, port_args, nodes = _prepare(server_args, supervisor, _num_prompts)
        # The weights take longest, so they load while this process does all the rest.
        arguments = (server_args, port_args)
        ready = _start_schedulers(run_scheduler_process_func, *arguments, supervisor)
        if server_args.dp_size > 1:
            supervisor.spawn("router").send(partial(hooks.router_main, *arguments))
        supervisor.spawn("detokenizer").send(
            partial(hooks.detokenizer_main, run_detokenizer_process_func, *arguments)
        )
        if _while_loading:
            _while_loading(*arguments)
        tokenizer_manager, template_manager = init_tokenizer_manager_func(*arguments)
        scheduler_infos = _scheduler_infos(server_args, ready, supervisor)
        scheduler_infos += nodes.wait_until_ready() if nodes else []
    except BaseException as error:
        _tell_other_nodes(error, supervisor)
        supervisor.close()
        if tokenizer_manager:
            tokenizer_manager.close()
        raise
    supervisor.failure.add_done_callback(
        lambda failure: tokenizer_manager.fail_from_thread(str(failure.result()))
    )
    return Launched(tokenizer_manager, template_manager, scheduler_infos, port_args)


def launch_other_node(
    server_args: ServerArgs, hook: hooks.RunSchedulerProcess, supervisor: Supervisor
) -> Future[None]:
    """Join node 0 and load this node's ranks. The future is done when node 0 stops in order."""
    try:
        server_args, port_args, nodes = _prepare(server_args, supervisor, None)
        assert nodes
        ready = _start_schedulers(hook, server_args, port_args, supervisor)
        for report in ready:  # node 0 may stop while they load
            wait([report, nodes.stopped, supervisor.failure], return_when=FIRST_COMPLETED)  # type: ignore[arg-type]
        if not nodes.stopped.done():
            nodes.report_ready(_scheduler_infos(server_args, ready, supervisor))
    except BaseException as error:
        _tell_other_nodes(error, supervisor)
        raise
    return nodes.stopped


def _prepare(
    args: ServerArgs, supervisor: Supervisor, num_prompts: int | None
) -> tuple[ServerArgs, PortArgs, Nodes | None]:
    """Settle the limits, with the other nodes if there are any, and allocate the addresses."""
    configure_logging(args.log_level)
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "8")
    if args.enable_trace:
        from treadle.telemetry.trace_settings import check_trace_settings

        check_trace_settings(args.otlp_traces_endpoint)
    model_config = fetch_supported_config(args.model_path, args.revision, args.is_embedding)
    if (header := model_config.raw.gguf) and not header.files[0].endswith(args.model_path):
        logger.info("Reading %s", header.files[0])
    if args.preferred_sampling_params:
        from treadle.frontend.sampling_defaults import check_preferred_sampling

        check_preferred_sampling(args, model_config)
    args = settle_adapters(choose_backend(args, model_config), model_config)
    memory, nodes = memory_for_plan(args, model_config), None
    if args.nnodes > 1:
        from treadle.launch.nodes import Nodes

        nodes = Nodes(args, model_config, supervisor)
    if nodes and args.node_rank:
        welcome, store_address = nodes.join(memory)
        plan = welcome.plan
        args.kv_cache_dtype = welcome.kv_cache_dtype  # `auto` may mean another type on this CPU
    else:
        plan = make_plan(args, model_config, memory, num_prompts)  # refuse early what cannot work
        if nodes:
            plan = make_plan(args, model_config, min(memory, nodes.gather()), num_prompts)
            store_address = nodes.welcome(plan)
    for notice in plan.notices:
        logger.warning("%s", notice)
    args = plan.apply(args)
    port_args = PortArgs.init_new(args)
    supervisor.own(Path(port_args.directory))
    if nodes:
        port_args = replace(port_args, rank_host=nodes.own_host, store_address=store_address)
    return args, port_args, nodes


def _start_schedulers(
    hook: hooks.RunSchedulerProcess, args: ServerArgs, port_args: PortArgs, supervisor: Supervisor
) -> list[Future[Report]]:
    main = partial(hooks.scheduler_main, with_registered_models(hook), args, port_args)
    return [
        supervisor.spawn(f"scheduler {rank_label(args, ranks)}".strip()).ask(partial(main, ranks))
        for ranks in local_ranks(args)
    ]


def _scheduler_infos(
    args: ServerArgs, ready: list[Future[Report]], supervisor: Supervisor
) -> list[Report]:
    return [
        (asdict(ranks) if rank_label(args, ranks) else {}) | supervisor.wait_for(report)
        for ranks, report in zip(local_ranks(args), ready, strict=True)
    ]


def _tell_other_nodes(error: BaseException, supervisor: Supervisor) -> None:
    """They hear of the supervisor's failure. An interrupt is none."""
    if isinstance(error, Exception):
        supervisor.fail(error if isinstance(error, TreadleError) else EngineError(repr(error)))
