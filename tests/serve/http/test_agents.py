"""Agent frameworks finish a tool loop, with only the base URL changed. The model is scripted."""

import asyncio
import json
from itertools import pairwise

import pytest

from ringmill.ops import PAGE
from support.scripted import scripted

QUESTION, ANSWER = "Weather?", "It is sunny."
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def weather(city: str) -> str:
    """Get the weather."""
    return f"Sun in {city}"


def model(turns):
    """Thinks, and calls the tool until the prompt has so many results and all its earlier thinking."""

    def say(prompt):
        done = prompt.count("Sun in ")
        assert prompt.count("Hm.") == done
        call = json.dumps({"name": "weather", "arguments": {"city": f"Paris {done}"}})
        return "<think>\nHm.\n</think>\n\n" + (ANSWER if done == turns else f"<tool_call>\n{call}\n</tool_call>")

    return say


@pytest.fixture(autouse=True)
def offline(thinker, monkeypatch):
    for name, value in {
        "OPENAI_BASE_URL": f"{thinker.url}/v1",
        "ANTHROPIC_BASE_URL": thinker.url,
        "OPENAI_API_KEY": "none",
        "ANTHROPIC_API_KEY": "none",
        "NO_PROXY": "127.0.0.1",
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    }.items():
        monkeypatch.setenv(name, value)


def test_anthropics_tool_runner_reuses_every_turns_pages(thinker):
    import anthropic

    with scripted(thinker, model(10)), anthropic.Anthropic() as client:
        turns = list(
            client.beta.messages.tool_runner(
                model=thinker.model,
                max_tokens=16000,
                tools=[anthropic.beta_tool(weather)],
                messages=[{"role": "user", "content": QUESTION}],
            )
        )
    assert len(turns) == 11 and turns[-1].content[-1].text == ANSWER
    for before, after in pairwise(turns):
        seen = before.usage.input_tokens + before.usage.cache_read_input_tokens
        assert after.usage.cache_read_input_tokens >= seen // PAGE * PAGE > 0


@pytest.mark.full
@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
def test_the_openai_agents_sdk(thinker, streamed):
    import agents
    import openai

    async def run():
        async with openai.AsyncOpenAI() as client:
            served = agents.OpenAIResponsesModel(thinker.model, client)
            agent = agents.Agent("A", instructions="Help.", model=served, tools=[agents.function_tool(weather)])
            if not streamed:
                return await agents.Runner.run(agent, QUESTION, auto_previous_response_id=True)
            async for _ in (result := agents.Runner.run_streamed(agent, QUESTION)).stream_events():
                pass
            return result

    agents.set_tracing_disabled(True)
    with scripted(thinker, model(2)) as script:
        assert asyncio.run(run()).final_output == ANSWER
    assert len(script.prompts) == 3 and not script.refused


@pytest.mark.full
@pytest.mark.parametrize("provider", ["openai-chat", "openai-responses", "anthropic"])
def test_pydantic_ai(thinker, provider):
    from pydantic_ai import Agent

    async def run():
        agent = Agent(f"{provider}:{thinker.model}", tools=[weather])
        async with agent.run_stream(QUESTION) as stream:
            return await stream.get_output(), (await agent.run(QUESTION)).output

    with scripted(thinker, model(2)) as script:
        assert asyncio.run(run()) == (ANSWER, ANSWER)
    assert len(script.prompts) == 6 and not script.refused


@pytest.mark.full
@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_litellm(thinker, provider):
    import litellm

    tools = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]
    messages, base = [{"role": "user", "content": QUESTION}], thinker.url + "/v1" * (provider == "openai")
    with scripted(thinker, model(2)):
        for _ in range(3):
            [choice] = litellm.completion(f"{provider}/{thinker.model}", messages, tools=tools, api_base=base).choices
            messages.append(choice.message)
            for call in choice.message.tool_calls or ():
                result = weather(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    assert (choice.message.content, choice.message.reasoning_content) == (ANSWER, "Hm.")
