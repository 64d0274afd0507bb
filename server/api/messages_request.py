"""The bodies of POST /v1/messages and /v1/messages/count_tokens."""

from typing import Annotated, Literal

from pydantic import Field

from server.api.fields import (
    OR_STRING,
    Body,
    Content,
    GenerationFields,
    Limit,
    Stops,
    TemplateFields,
    TextFormat,
    TextPart,
    joined,
)
from server.errors import ApiError
from server.job import Job
from server.text.conversation import Conversation, Json, Message, message, past_call, tool_result
from server.text.tools import Tool, ToolUse, tool_use

# Claude Code opens its system prompt with a block that differs in every request.
_BILLING_BLOCK = "x-anthropic-billing-header"


class Block(TextPart):
    kinds = ("text", "tool_use", "tool_result", "thinking", "redacted_thinking")

    id: str = ""
    name: str = ""
    input: Json = {}
    tool_use_id: str = ""
    content: Content = []
    is_error: bool = False


class Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], OR_STRING]

    def for_template(self) -> list[Message]:
        """Results come first, each as a message. Another model's thinking is left out."""
        results = [
            tool_result(block.tool_use_id, "Error: " * block.is_error + joined(block.content))
            for block in self._of("tool_result")
        ]
        calls = [past_call(block.id, block.name, block.input) for block in self._of("tool_use")]
        if calls and self.role != "assistant":
            raise ApiError("messages: only the assistant has tool_use blocks.", param="messages")
        text = joined(self._of("text"))
        return (
            [*results, message(self.role, text, calls)] if text or calls or not results else results
        )

    def _of(self, kind: str) -> list[Block]:
        return [block for block in self.content if block.type == kind]


class CustomTool(Body):
    type: Literal["custom"] = "custom"  # the others are run or defined by Anthropic
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool = False


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Body):
    type: Literal["disabled", "adaptive"]  # adaptive lets a model answer without thinking


class OutputConfig(Body):
    format: TextFormat = TextFormat()


class CountRequest(TemplateFields):
    model: str | None = None
    system: Content = []
    messages: list[Turn] = Field(min_length=1)
    tools: list[CustomTool] = []
    tool_choice: ToolChoice = ToolChoice()

    def input(self) -> Conversation:
        system = joined(block for block in self.system if not block.text.startswith(_BILLING_BLOCK))
        turns = [message("system", system)] if system else []
        turns += (part for turn in self.messages for part in turn.for_template())
        last = turns[-1]
        prefilled = last["role"] == "assistant" and "tool_calls" not in last
        if prefilled and not last["content"] and len(turns) > 1:
            return self.conversation(turns[:-1])
        return self.conversation(turns, prefilled)

    def tool_use(self) -> ToolUse | None:
        tools = [Tool(t.name, t.description, t.input_schema, t.strict) for t in self.tools]
        choice = self.tool_choice
        if choice.type == "tool":
            return tool_use(tools, "required", [choice.name], parallel=False)
        mode = "required" if choice.type == "any" else choice.type
        return tool_use(tools, mode, parallel=not choice.disable_parallel_tool_use)


class MessagesRequest(GenerationFields, CountRequest):
    unsupported = GenerationFields.unsupported | {"container": (), "mcp_servers": ([],)}

    max_tokens: Limit
    stop_sequences: Stops = []
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: TextFormat = TextFormat()  # the earlier place of output_config.format

    def job(self) -> Job:
        return self.shared_job(
            self.output_config.format.format("output_config.format")
            or self.output_format.format("output_format"),
            input=self.input(),
            max_tokens=self.max_tokens,
            yields_to_context=True,  # the field is required, so clients fill in a large number
            stops=self.stop_sequences,
            tools=self.tool_use(),
        )
