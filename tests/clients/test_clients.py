"""Frameworks against real weights. A 360M model cannot choose tools, so calls are forced."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Literal

import agents
import instructor
import litellm
import openai
import pydantic_ai
import pytest
from huggingface_hub import snapshot_download
from langchain_core.exceptions import ContextOverflowError
from langchain_openai import ChatOpenAI
from pydantic import BaseModel

MODEL = "SmolLM2-360M-Instruct"
QUESTION = "What is the capital of France?"
ASK = [{"role": "user", "content": QUESTION}]
TOO_LONG = "word " * 3000


class City(BaseModel):
    name: Literal["Oslo", "Paris", "Rome"]


class Answer(BaseModel):
    """The answer to the question."""

    capital: City
    on_the_coast: bool | None


def weather(city: Literal["Oslo", "Paris", "Rome"]) -> str:
    """Tells the weather in a city."""
    return f"It is snowing in {city}."


@pytest.mark.parametrize("responses", [False, True], ids=["chat", "responses"])
def test_langchain(responses):
    model = ChatOpenAI(model=MODEL, temperature=0, max_tokens=100, use_responses_api=responses)
    assert "Paris" in model.invoke(QUESTION).text
    assert "".join(chunk.text for chunk in model.stream(QUESTION)) == model.invoke(QUESTION).text
    for method in ("json_schema", "function_calling"):
        assert isinstance(
            model.with_structured_output(Answer, method=method).invoke(QUESTION), Answer
        )

    history = [("user", "What is the weather in Rome?")]
    first, *rest = model.bind_tools([weather], tool_choice="weather").stream(history)
    asked = sum(rest, first)
    [call] = asked.tool_calls
    result = {"role": "tool", "tool_call_id": call["id"], "content": weather(**call["args"])}
    assert "snow" in model.invoke([*history, asked, result]).text
    with pytest.raises(ContextOverflowError):
        model.invoke(TOO_LONG)


@pytest.mark.parametrize("provider", ["openai-chat", "openai-responses", "anthropic"])
def test_pydantic_ai(provider):
    # Greedy by min_p, since it drops the usual sampling settings for Anthropic.
    agent = pydantic_ai.Agent(f"{provider}:{MODEL}", model_settings={"extra_body": {"min_p": 1}})

    async def run():
        async with agent.run_stream(QUESTION) as stream:
            assert "Paris" in await stream.get_output()
        assert isinstance((await agent.run(QUESTION, output_type=Answer)).output, Answer)

    asyncio.run(run())


@pytest.mark.parametrize("api", ["responses", "chat_completions"])
def test_openai_agents(api):
    async def run():
        provider = agents.OpenAIProvider(
            openai_client=openai.AsyncOpenAI(), use_responses=api == "responses"
        )
        plain = agents.Agent(name="Forecaster", model=provider.get_model(MODEL))
        greedy = agents.ModelSettings(temperature=0, max_tokens=100)
        typed = plain.clone(output_type=City, model_settings=greedy)
        assert (await agents.Runner.run(typed, QUESTION)).final_output == City(name="Paris")

        forced = greedy.resolve(agents.ModelSettings(tool_choice="weather"))
        agent = plain.clone(tools=[agents.function_tool(weather)], model_settings=forced)
        whole = await agents.Runner.run(agent, "What is the weather in Rome?")
        streamed = agents.Runner.run_streamed(agent, "What is the weather in Rome?")
        assert [event async for event in streamed.stream_events()]
        assert "snow" in whole.final_output
        assert streamed.final_output == whole.final_output

    asyncio.run(run())


@pytest.mark.parametrize("mode", ["TOOLS", "JSON_SCHEMA", "RESPONSES_TOOLS"])
def test_instructor(mode):
    client = instructor.from_openai(openai.OpenAI(), mode=instructor.Mode[mode])
    answer = client.create(
        model=MODEL, messages=ASK, response_model=Answer, temperature=0, max_retries=0
    )
    assert isinstance(answer, Answer)


@pytest.mark.parametrize("provider", ["openai", "hosted_vllm", "anthropic"])
def test_litellm(server, provider):
    def complete(messages=ASK, **fields):
        base = server.url if provider == "anthropic" else f"{server.url}/v1"
        return litellm.completion(
            f"{provider}/{MODEL}", messages, api_base=base, temperature=0, max_tokens=100, **fields
        )

    text = "".join(chunk.choices[0].delta.content or "" for chunk in complete(stream=True))
    assert "Paris" in text
    assert complete().choices[0].message.content == text
    Answer.model_validate_json(complete(response_format=Answer).choices[0].message.content)
    tool = openai.pydantic_function_tool(City)
    choice = {"type": "function", "function": {"name": "City"}}
    [call] = complete(tools=[tool], tool_choice=choice).choices[0].message.tool_calls
    City.model_validate_json(call.function.arguments)
    with pytest.raises(litellm.ContextWindowExceededError):
        complete([{"role": "user", "content": TOO_LONG}])


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions", "/v1/responses"])
def test_guidellm(server, tmp_path, route):
    tokenizer = snapshot_download(f"HuggingFaceTB/{MODEL}", allow_patterns=["*.json", "*.txt"])
    report = tmp_path / "report.json"
    options = {
        "--backend": f"kind=openai_http,target={server.url},request_format={route}",
        "--profile": "kind=concurrent,streams=2",
        "--constraint": "kind=max_requests,count=4",
        "--tokenizer": f"kind=hf_auto,model={tokenizer}",
        "--data": "kind=synthetic_text,prompt_tokens=32,output_tokens=16",
        "--output": f"kind=json,path={report}",
    }
    command = [Path(sys.executable).with_name("guidellm"), "run", "--disable-console"]
    command += [f"{name}={value}" for name, value in options.items()]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    [benchmark] = json.loads(report.read_bytes())["benchmarks"]
    assert [r["output_tokens"] for r in benchmark["requests"]["successful"]] == [16] * 4
