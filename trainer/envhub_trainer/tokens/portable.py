"""A chat template that gives any server the prompts that envhub gave the model.

`Template.render` changes a conversation in Python before the model's own template sees it. These are the same changes,
in Jinja, to stand in front of that template.
"""

import json

_EACH = """{%- set envhub = namespace(turns=[], after_tool=false) -%}
{%- for turn in messages -%}
  {%- set text = turn.content if turn.content is string else (turn.content or []) | map(attribute="text") | join -%}
BODY
{%- endfor -%}
{%- set messages = envhub.turns -%}
"""

FILL_EMPTY_REPLIES = _EACH.replace(
    "BODY",
    """  {%- set empty = turn.role == "assistant" and not (text | trim or turn.tool_calls) -%}
  {%- set envhub.turns = envhub.turns + [{"role": "assistant", "content": envhub_filler} if empty else turn] -%}""",
)

TOOLS_AS_TEXT = (
    _EACH.replace(
        "BODY",
        r"""  {%- if turn.role == "tool" -%}
    {%- set text = "<tool_response>\n" ~ text ~ "\n</tool_response>" -%}
    {%- if envhub.after_tool -%}
      {%- set text = envhub.turns[-1].content ~ "\n" ~ text -%}
      {%- set envhub.turns = envhub.turns[:-1] -%}
    {%- endif -%}
    {%- set envhub.turns = envhub.turns + [{"role": "user", "content": text}] -%}
  {%- elif turn.tool_calls -%}
    {%- set written = namespace(parts=[text] if text else []) -%}
    {%- for call in turn.tool_calls -%}
      {%- set given = call.function.arguments -%}
      {%- set body = '{"name": ' ~ (call.function.name | tojson) ~ ', "arguments": ' -%}
      {%- set body = body ~ (given if given is string else given | tojson) ~ "}" -%}
      {%- set written.parts = written.parts + ["<tool_call>\n" ~ body ~ "\n</tool_call>"] -%}
    {%- endfor -%}
    {%- set envhub.turns = envhub.turns + [{"role": "assistant", "content": written.parts | join("\n")}] -%}
  {%- else -%}
    {%- set envhub.turns = envhub.turns + [dict(turn, content=text)] -%}
  {%- endif -%}
  {%- set envhub.after_tool = turn.role == "tool" -%}""",
    )
    + r"""{%- if tools -%}
  {%- set listed = namespace(lines=[]) -%}
  {%- for tool in tools | map(attribute="function") -%}
    {%- set shown = {"name": tool.name, "description": tool.description or "", "parameters": tool.parameters or {"type": "object", "properties": {}}} -%}
    {%- set listed.lines = listed.lines + [shown | tojson] -%}
  {%- endfor -%}
  {%- set guide = envhub_guide[0] ~ (listed.lines | join("\n")) ~ envhub_guide[1] -%}
  {%- set own = messages[0].role == "system" -%}
  {%- set first = {"role": "system", "content": messages[0].content ~ "\n\n" ~ guide if own else guide} -%}
  {%- set messages = [first] + (messages[1:] if own else messages) -%}
{%- endif -%}
{%- set tools = none -%}
"""  # noqa: E501
)

JOIN_USERS = _EACH.replace(
    "BODY",
    r"""  {%- if turn.role not in envhub_as_user -%}
    {%- set envhub.turns = envhub.turns + [turn] -%}
  {%- elif envhub.turns and envhub.turns[-1].role == "user" -%}
    {%- set joined = {"role": "user", "content": envhub.turns[-1].content ~ "\n\n" ~ text} -%}
    {%- set envhub.turns = envhub.turns[:-1] + [joined] -%}
  {%- else -%}
    {%- set envhub.turns = envhub.turns + [{"role": "user", "content": text}] -%}
  {%- endif -%}""",
)


def assign(name: str, value: object, unless_given: bool = False) -> str:
    literal = _literal(value)
    return f"{{%- set {name} = {f'{name} if {name} is defined else ' if unless_given else ''}{literal} -%}}\n"


def _literal(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
