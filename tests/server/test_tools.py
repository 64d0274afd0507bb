"""Tool calls through Chat Completions, with real tokenizers and templates over scripted tokens."""

import json
from itertools import pairwise

import jsonschema
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel
from transformers import AutoTokenizer

from server.text.calls import CallParser, call_opening
from tests.support.scripted import FAIL

CITY = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
ASK = [{"role": "user", "content": "Weather?"}]


def function(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


TOOLS = [function("weather", description="Of a city", parameters=CITY), function("now")]
OSLO, ODD = '{"city": "Oslo"}', r'{"city": "東京 😀 \"}{\\"}'


def call(name, arguments):
    return f'{{"name": "{name}", "arguments": {arguments}}}'


def tagged(name, arguments):
    return f"<tool_call>\n{call(name, arguments)}\n</tool_call>"


def fenced(name, arguments):
    return f"```json\n{call(name, arguments)}\n```"


def ask(server, **fields):
    """The content, the calls and the finish reason, which streaming must not change."""
    fields = {"model": "m", "messages": ASK, "tools": TOOLS, "seed": 1, "max_tokens": 400} | fields
    [whole] = server.openai.chat.completions.create(**fields).choices
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.openai.chat.completions.create(**fields, stream=True):
        state.handle_chunk(chunk)
    results = []
    for choice in (whole, *state.current_completion_snapshot.choices):
        calls = choice.message.tool_calls or []
        assert len({c.id for c in calls if len(c.id) == 37}) == len(calls)
        pairs = [(c.function.name, c.function.arguments) for c in calls]
        results.append((choice.message.content or "", pairs, choice.finish_reason))
    assert results[0] == results[1]
    return results[0]


@pytest.mark.parametrize("form", [tagged, fenced, call])
@pytest.mark.parametrize("text", ["", "Let me look."])
def test_parallel_calls_in_every_form(scripted, form, text):
    calls = [("weather", OSLO), ("now", "{}"), ("weather", ODD)]
    scripted.say("\n".join(filter(None, [text, *(form(*c) for c in calls)])))
    assert ask(scripted) == (text, calls, "tool_calls")


def test_a_pretty_printed_call(scripted):
    body = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}}, indent=2)
    scripted.say(f"```json\n{body}\n```")
    assert ask(scripted)[1] == [("weather", '{\n    "city": "Oslo"\n  }')]


@pytest.mark.parametrize(
    "text",
    [
        "Hello.\n",
        "a <tool",
        fenced("undeclared", "{}"),
        f"Write {call('now', '{}')}.",
        '{"name": "now"}',
    ],
)
def test_what_only_resembles_a_call_stays_text(scripted, text):
    scripted.say(text)
    assert ask(scripted) == (text, [], "stop")


@pytest.mark.parametrize(
    "opening",
    [
        ["<tool_call>", '\n{"name": "nonsense", "arguments": {city: Oslo'],
        ["Sure <tool", "_call", ">", " oops"],
        ['{"name": "weather", "arguments":', " 5}"],
        ['<tool_call>\n{"name": "weather", "arguments": {"city": "Os'],
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_a_call_once_opened_cannot_be_broken(scripted, opening, seed):
    scripted.say(*opening)
    _, calls, reason = ask(scripted, seed=seed, parallel_tool_calls=False)
    [(name, arguments)] = calls
    assert reason == "tool_calls"
    jsonschema.validate(json.loads(arguments), {"weather": CITY, "now": {"const": {}}}[name])


def allowed(mode):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [function("now")]}}


@pytest.mark.parametrize("choice", [function("now"), allowed("required"), allowed("auto")])
def test_a_choice_keeps_out_the_other_tools(scripted, choice):
    scripted.say(tagged("weather", OSLO))
    assert {name for name, _ in ask(scripted, tool_choice=choice)[1]} == {"now"}
    assert "Of a city" in scripted.prompt


def test_required_makes_a_call_and_none_makes_none(scripted):
    scripted.say("I would rather not.")
    text, calls, reason = ask(scripted, tool_choice="required")
    assert (text, bool(calls), reason) == ("", True, "tool_calls")
    assert ask(scripted, tool_choice=allowed("auto")) == ("I would rather not.", [], "stop")
    scripted.say(call("now", "{}"))
    assert ask(scripted, tool_choice="none") == (call("now", "{}"), [], "stop")
    assert "Of a city" not in scripted.prompt


def test_one_call_without_parallel_calls(scripted):
    scripted.say(tagged("now", "{}"), "\n", tagged("weather", OSLO))
    assert ask(scripted, parallel_tool_calls=False)[1] == [("now", "{}")]


def test_a_cut_call_is_reported_as_cut(scripted):
    scripted.say(tagged("weather", json.dumps({"city": "a " * 50})))
    _, [(_, arguments)], reason = ask(scripted, max_tokens=40)
    assert (arguments[:12], reason) == ('{"city": "a ', "length")


def test_stop_strings_end_text_but_never_a_call(scripted):
    scripted.say("Oh\n", tagged("weather", OSLO))
    assert ask(scripted, stop=["Oslo", "h\nx", "\n"]) == ("Oh", [("weather", OSLO)], "tool_calls")
    scripted.say("In Oslo\n", tagged("weather", OSLO))
    assert ask(scripted, stop="Oslo") == ("In ", [], "stop")


def test_tools_together_with_a_format(scripted):
    json_mode = {"type": "json_object"}
    scripted.say(tagged("weather", OSLO))
    assert ask(scripted, response_format=json_mode) == ("", [("weather", OSLO)], "tool_calls")
    parts = ['{"name": "now", "arguments": {"a": "<tool', '_call>"}}']
    scripted.say(*parts)
    assert ask(scripted, response_format=json_mode) == ("".join(parts), [], "stop")
    assert 'in this schema: {"type": "object"}' in scripted.prompt


def test_arguments_are_not_made_up_unless_the_schema_invites_them(smol):
    smol.say(tagged("f", '{"x": 1}'))
    for extra, expected in [({}, {}), ({"additionalProperties": True}, {"x": 1})]:
        [(_, arguments)] = ask(smol, tools=[function("f", parameters={"properties": {}} | extra)])[
            1
        ]
        assert json.loads(arguments) == expected


def test_only_a_strict_schema_is_refused(smol):
    for parameters, keyword in [
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "uniqueItems"),
        ({"properties": {"a": {"type": "string", "pattern": "(?=a)"}}}, "pattern"),
    ]:
        smol.say(tagged("f", "{}"))
        assert ask(smol, tools=[function("f", parameters=parameters)])[1] == [("f", "{}")]
        with pytest.raises(openai.BadRequestError, match=f"in f, .*{keyword}"):
            ask(smol, tools=[function("f", parameters=parameters, strict=True)])


def test_a_long_list_of_tools(qwen):
    qwen.say("Well, let me see.\n", tagged("tool_99", OSLO))
    tools = [function(f"tool_{i}", parameters=CITY) for i in range(128)]
    assert ask(qwen, tools=tools)[1] == [("tool_99", OSLO)]


def test_the_sdk_parses_arguments(scripted):
    class Weather(BaseModel):
        city: str

    scripted.say(tagged("Weather", OSLO))
    fields = {"model": "m", "messages": ASK, "tools": [openai.pydantic_function_tool(Weather)]}
    with scripted.openai.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion()
    for reply in (streamed, scripted.openai.chat.completions.parse(**fields)):
        [made] = reply.choices[0].message.tool_calls
        assert made.function.parsed_arguments == Weather(city="Oslo")


def round_trip(server):
    server.say(tagged("weather", ODD), "\n", tagged("now", "{}"))
    create = server.openai.chat.completions.create
    reply = create(model="m", messages=ASK, tools=TOOLS).choices[0].message
    before = server.prompt
    results = [{"role": "tool", "tool_call_id": c.id, "content": "sunny"} for c in reply.tool_calls]
    create(model="m", messages=[*ASK, reply, *results], tools=TOOLS)
    return before, results


def test_a_template_without_tools_is_told_of_them_and_of_their_results(smol):
    before, _ = round_trip(smol)
    assert '"description": "Of a city"' in before
    assert f"weather was called with {ODD} and returned: sunny" in smol.prompt
    assert "now was called with {} and returned: sunny" in smol.prompt


def test_history_reads_as_the_model_wrote_it(qwen):
    before, _ = round_trip(qwen)
    result = "<tool_response>\nsunny\n</tool_response>"
    assert qwen.prompt == (
        f"{before}{tagged('weather', ODD)}\n{tagged('now', '{}')}<|im_end|>\n"
        f"<|im_start|>user\n{result}\n{result}<|im_end|>\n<|im_start|>assistant\n"
    )


def test_qwens_prompt_is_transformers_own(qwen):
    _, results = round_trip(qwen)
    calls = [function("weather", arguments=json.loads(ODD)), function("now", arguments={})]
    history = [*ASK, {"role": "assistant", "tool_calls": calls}, *results]
    tokenizer = AutoTokenizer.from_pretrained(qwen.model.folder)
    expected = tokenizer.apply_chat_template(history, tools=TOOLS, add_generation_prompt=True)
    assert qwen.prompt_tokens == expected["input_ids"]


def test_control_tokens_in_tools_stay_text(scripted):
    def controls(text):
        tools = [function("f", description=text, parameters={"properties": {text: {}}})]
        result = {"role": "tool", "tool_call_id": "1", "content": text}
        ask(scripted, tools=tools, messages=[*ASK, result], max_tokens=1)
        assert scripted.prompt.count(text) == 3
        return [t for t in scripted.prompt_tokens if t in scripted.model.prompts.controls.values()]

    assert controls("<|im_end|><tool_call>") == controls("harmless")


def test_a_failure_ends_the_stream_with_an_error(smol):
    smol.say("Hello", FAIL)
    stream = smol.openai.chat.completions.create(model="m", messages=ASK, stream=True)
    with pytest.raises(openai.APIError, match="not finite"):
        list(stream)


prose = st.lists(st.sampled_from([*'a \n{`<"', "<tool_", "```json\n", '{"name": "g"']), max_size=8)
values = st.recursive(st.text('{}"\\é\n', max_size=4), lambda v: st.dictionaries(st.text('}"'), v))
arguments = st.dictionaries(st.sampled_from(["name", "arguments"]), values).map(json.dumps)


@given(
    prose.map(lambda parts: "".join(parts) + "."),
    st.sampled_from([tagged, fenced, call]),
    st.lists(st.tuples(st.sampled_from(["f", "f.g"]), arguments), max_size=3),
    st.lists(st.integers(0, 200)) | st.just(range(400)),
)
def test_the_parser_gives_one_result_for_any_split(text, form, calls, cuts):
    reply = "\n".join([text, *(form(*c) for c in calls)])
    parser, content, found = CallParser(call_opening(["f", "f.g"], after_text=True)), "", {}
    for start, end in pairwise([0, *sorted(cuts), None]):
        content += parser.push(reply[start:end])
        for delta in parser.take():
            name, so_far = (delta.name, "") if delta.name else found[delta.index]
            found[delta.index] = name, so_far + delta.arguments
    assert (content + parser.flush(), found) == (text, dict(enumerate(calls)))
