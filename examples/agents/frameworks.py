"""One agent with one tool, written for three frameworks. All that they know of the budget is `http`."""

from collections.abc import Awaitable, Callable

import httpx2

Agent = Callable[[str], Awaitable[object]]

MODEL = "m"


async def look_up(topic: str) -> str:
    """Look a topic up in the harbour's records."""
    return f"The harbour's records mention {topic} several times."


def langgraph(url: str, http: httpx2.AsyncClient) -> Agent:
    """Streams Anthropic's messages."""
    from langchain_anthropic import ChatAnthropic
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    chat = ChatAnthropic(model=MODEL, base_url=url, api_key="none", streaming=True, http_async_client=http)
    model = chat.bind_tools([look_up])

    async def think(state: MessagesState) -> dict[str, object]:
        return {"messages": [await model.ainvoke(state["messages"])]}

    graph = StateGraph(MessagesState).add_node("think", think).add_node("tools", ToolNode([look_up]))
    graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
    agent = graph.compile()
    return lambda task: agent.ainvoke({"messages": [task]})


def pydantic_ai(url: str, http: httpx2.AsyncClient) -> Agent:
    """Calls OpenAI's chat completions."""
    import pydantic_ai
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=f"{url}/v1", api_key="none", http_client=http)
    return pydantic_ai.Agent(OpenAIChatModel(MODEL, provider=provider), tools=[look_up]).run


def openai_agents(url: str, http: httpx2.AsyncClient) -> Agent:
    """Streams OpenAI's responses."""
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=f"{url}/v1", api_key="none", http_client=http)
    model = agents.OpenAIResponsesModel(MODEL, client)
    agent = agents.Agent("Researcher", model=model, tools=[agents.function_tool(look_up)])

    async def run(task: str) -> None:
        async for _ in agents.Runner.run_streamed(agent, task).stream_events():
            pass

    return run


FRAMEWORKS = {"LangGraph": langgraph, "pydantic-ai": pydantic_ai, "OpenAI Agents SDK": openai_agents}
