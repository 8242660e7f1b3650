"""The parts of a chat request that carry a JSON schema: `response_format`, tools and their calls."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from deployments.ingress.json_values import check_value_count
from deployments.ingress.schemas.chat_base import ChatObject
from deployments.settings.validation import otherwise
from models.errors import Refused
from models.vlm.chat import Tool, ToolCall
from models.vlm.json_schema import Schema, check_depth, check_schema, check_size

MAX_TOOLS = 1024
MAX_ENFORCED_TOOLS = 128  # each is compiled into a grammar
MAX_CALLS = 128  # of one message
MAX_DESCRIPTION_CHARACTERS = 2**16

Name = Annotated[
    str, Field(pattern=r"^[\w.:-]{1,128}$"), otherwise("a name has 1 to 128 letters, digits and any of _.:-")
]
FunctionType = Annotated[Literal["function"], otherwise("the only type of tool is function")]


def _enforceable(schema: Schema) -> Schema:
    check_schema(schema)
    return schema


class NamedSchema(ChatObject):
    name: str | None = Field(None, max_length=200)
    description: str | None = Field(None, max_length=MAX_DESCRIPTION_CHARACTERS)
    body: Annotated[Schema, AfterValidator(_enforceable)] = Field(alias="schema")
    strict: bool | None = Field(None, description="The schema is enforced either way")


class ResponseFormat(ChatObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _matches_its_type(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("the type json_schema, and no other, has the field json_schema")
        return self

    def answer_schema(self) -> Schema | None:
        if self.json_schema is None:
            return {"type": "object"} if self.type == "json_object" else None
        described = {"description": self.json_schema.description} if self.json_schema.description else {}
        return self.json_schema.body | described


class Function(ChatObject):
    name: Name
    description: str = Field("", max_length=MAX_DESCRIPTION_CHARACTERS)
    parameters: Schema = Field({})
    strict: bool = False

    @field_validator("parameters")
    @classmethod
    def _describes_an_object(cls, schema: Schema) -> Schema:
        check_size(schema)
        if schema.get("type", "object") != "object":
            raise ValueError("its type must be object, with a property for each argument")
        return schema


class ToolFields(ChatObject):
    type: FunctionType
    function: Function

    def tool(self) -> Tool:
        function = self.function
        return Tool(function.name, function.description, function.parameters, function.strict)


class FunctionName(ChatObject):
    name: Name


class NamedTool(ChatObject):
    type: FunctionType
    function: FunctionName


class FunctionCall(FunctionName):
    arguments: str
    parsed_arguments: Any = None  # the openai client's copy of `arguments`

    @field_validator("arguments")
    @classmethod
    def _is_an_object(cls, arguments: str) -> str:
        check_value_count(arguments.encode())
        try:
            value = json.loads(arguments := arguments or "{}")
        except (ValueError, RecursionError):
            value = None
        if not isinstance(value, dict):
            raise ValueError("it must be the text of a JSON object")
        check_depth(value)
        return arguments


class CallFields(ChatObject):
    id: str = Field(min_length=1, max_length=200)
    type: FunctionType = "function"
    function: FunctionCall
    index: int | None = None  # left over from a stream

    def call(self) -> ToolCall:
        return ToolCall(self.id, self.function.name, self.function.arguments)


def offered_tools(tools: list[ToolFields], choice: str | NamedTool) -> tuple[Tool, ...]:
    """The tools that may be called under `tool_choice`."""
    if isinstance(choice, NamedTool):
        return tuple(each.tool() for each in tools if each.function.name == choice.function.name)
    return () if choice == "none" else tuple(each.tool() for each in tools)


def check_enforced(tools: tuple[Tool, ...], required: bool) -> None:
    """Other tools' schemas are only shown to the model, so they may have any keyword."""
    enforced = [tool for tool in tools if required or tool.strict]
    if len(enforced) > MAX_ENFORCED_TOOLS:
        raise Refused(f"at most {MAX_ENFORCED_TOOLS} tools may be required or strict; offer fewer", "tools")
    for tool in enforced:
        try:
            check_schema(tool.arguments_schema)
        except ValueError as error:
            raise Refused(f"tools: the parameters of {tool.name}: {error}", "tools") from None
