"""The share of small tasks that agents of openai-agents and pydantic-ai finish against a server.

It needs `pip install openai-agents 'pydantic-ai-slim[openai]'`, and nothing of Treadle.
"""

import argparse
import asyncio
import re
from collections import Counter
from collections.abc import Awaitable, Callable

from openai import AsyncOpenAI

from benchmarks.agent_tasks import HELD_OUT, TUNING, Task

INSTRUCTIONS = "You are a helpful assistant."
MAX_TURNS = 4  # a chain takes three
SAMPLING = {"temperature": 0, "max_tokens": 96}
TASK_SETS = {"tuning": TUNING, "held-out": HELD_OUT}

# An agent's final answer, or None if it ran out of turns or gave up on the model's calls.
RunAgent = Callable[[AsyncOpenAI, str, Task], Awaitable[str | None]]


async def run_openai_agents(client: AsyncOpenAI, model: str, task: Task) -> str | None:
    """Over /v1/responses."""
    import agents

    agents.set_tracing_disabled(True)
    agent = agents.Agent(
        name="assistant",
        instructions=INSTRUCTIONS,
        model=agents.OpenAIResponsesModel(model, client),
        model_settings=agents.ModelSettings(**SAMPLING),
        tools=[agents.function_tool(tool) for tool in task.tools],
    )
    try:
        return (await agents.Runner.run(agent, task.question, max_turns=MAX_TURNS)).final_output
    except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):
        return None


async def run_pydantic_ai(client: AsyncOpenAI, model: str, task: Task) -> str | None:
    """Over /v1/chat/completions."""
    import pydantic_ai
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    agent = pydantic_ai.Agent(
        OpenAIChatModel(model, provider=OpenAIProvider(openai_client=client)),
        instructions=INSTRUCTIONS,
        model_settings=SAMPLING,
        tools=task.tools,
    )
    limits = pydantic_ai.UsageLimits(request_limit=MAX_TURNS)
    try:
        return (await agent.run(task.question, usage_limits=limits)).output
    except (pydantic_ai.UsageLimitExceeded, pydantic_ai.UnexpectedModelBehavior):
        return None


LIBRARIES: dict[str, RunAgent] = {
    "openai-agents": run_openai_agents,
    "pydantic-ai": run_pydantic_ai,
}


def outcome(task: Task, answer: str | None) -> str:
    if answer is None:
        return "no answer"
    is_right = all(re.search(rf"\b({fact})\b", answer, re.IGNORECASE) for fact in task.facts)
    return "finished" if is_right else "wrong"


async def measure(client: AsyncOpenAI, library: str, task_set: str) -> None:
    tasks, model = TASK_SETS[task_set], (await client.models.list()).data[0].id
    answers = await asyncio.gather(*(LIBRARIES[library](client, model, task) for task in tasks))
    finished: Counter[str] = Counter()
    print(f"\n{library}, {task_set} tasks")
    for task, answer in zip(tasks, answers, strict=True):
        result = outcome(task, answer)
        finished[task.kind] += result == "finished"
        print(f"  {result:9}  {task.question}  {answer!r}")
    for kind, count in Counter(task.kind for task in tasks).items():
        print(f"{kind}: {finished[kind]} of {count}")
    print(f"all: {finished.total()} of {len(tasks)}", flush=True)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="the server, such as http://127.0.0.1:30000")
    parser.add_argument("--libraries", nargs="+", choices=LIBRARIES, default=list(LIBRARIES))
    parser.add_argument("--tasks", nargs="+", choices=TASK_SETS, default=list(TASK_SETS))
    args = parser.parse_args()
    url = f"{args.url.rstrip('/')}/v1"
    async with AsyncOpenAI(base_url=url, api_key="none", timeout=None) as client:
        for task_set in args.tasks:
            for library in args.libraries:
                await measure(client, library, task_set)


if __name__ == "__main__":
    asyncio.run(main())
