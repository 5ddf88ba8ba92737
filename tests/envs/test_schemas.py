"""Tools as people describe them."""

import pytest
from pydantic import BaseModel

from mtrl.envs import Tool
from mtrl.envs.core.options import ChatOptions
from mtrl.envs.tools.functions import Toolbox
from mtrl.errors import UsageError
from mtrl.types import ToolCall


def accepts(schema, **arguments):
    toolbox = Toolbox([Tool(lambda **_: "ok", schema, name="tool")], ChatOptions())
    result = toolbox.run(ToolCall("tool", arguments))
    assert not result.exception
    return result.ok


@pytest.mark.parametrize(
    "section",
    [
        "Args:\n    code: The code.\n\nReturns:\n    What it holds.",
        "Parameters\n----------\ncode : str\n    The code.",
        ":param code: The code.\n:returns: What it holds.",
    ],
)
def test_all_the_prose_of_a_docstring_describes_the_tool(section):
    def shelf(code: str) -> str: ...

    shelf.__doc__ = f"Say what a\nshelf holds.\n\nCodes are like 7/B.\n\n{section}\n\nAsk once."
    function = Tool(shelf).schema["function"]
    assert function["description"] == "Say what a shelf holds.\n\nCodes are like 7/B.\n\nAsk once."
    assert function["parameters"]["properties"]["code"]["description"].startswith("The code.")


def test_a_callable_object_is_described_as_a_function_is():
    class Shelf:
        def __call__(self, code: str) -> str:
            """Say what a shelf holds.

            Ask once.

            Args:
                code: The code.
            """

    assert Tool(Shelf()).description == "Say what a shelf holds.\n\nAsk once."


def test_a_schema_that_is_one_reference_shows_its_arguments():
    class Node(BaseModel):
        name: str
        children: list["Node"]

    schema = Node.model_json_schema()
    shown = Tool(print, schema).schema["function"]["parameters"]
    assert list(shown["properties"]) == shown["required"] == ["name", "children"]
    assert accepts(schema, name="a", children=[]) and not accepts(schema, name="a", children=[1])


def test_patterns_are_in_the_dialect_of_json_schema():
    schema = {
        "properties": {"name": {"type": "string", "pattern": r"^(?<first>\p{Lu})\p{L}*$"}},
        "patternProperties": {r"^\p{N}+$": {"type": "integer"}},
        "additionalProperties": False,
    }
    assert accepts(schema, name="Örebro", **{"12": 1})
    assert not any(accepts(schema, **own) for own in ({"name": "örebro"}, {"12": "a"}, {"x": 1}))
    with pytest.raises(UsageError, match="not valid"):
        accepts({"properties": {"name": {"pattern": "("}}})


def test_types_may_be_named_as_in_python():
    properties = {
        "to": {"type": "tuple", "items": {"type": "float"}},
        "type": {"type": "any", "default": {"type": "dict"}},
    }
    schema = {"type": "dict", "properties": properties}
    assert Tool(print, schema).schema["function"]["parameters"]["properties"] == {
        "to": {"type": "array", "items": {"type": "number"}},
        "type": {"default": {"type": "dict"}},
    }
    assert (accepts(schema, to=[1.5], type=7), accepts(schema, to=["far"])) == (True, False)
