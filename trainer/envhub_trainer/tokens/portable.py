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

COMPACT = """{%- set envhub = namespace(offered=[], same=true) -%}
{%- for tool in tools or [] -%}
  {%- set parameters = tool.function.parameters or {"type": "object", "properties": {} } -%}
  {%- set shown = {"name": tool.function.name, "description": tool.function.description or "", "parameters": parameters} -%}
  {%- set envhub.offered = envhub.offered + [shown] -%}
{%- endfor -%}
{%- for tool in envhub_fixed.tools -%}
  {%- set envhub.same = envhub.same and tool in envhub.offered -%}
{%- endfor -%}
{%- set tools = none if envhub.same and envhub.offered | length == envhub_fixed.tools | length else tools or none -%}
{%- if (envhub_fixed.system or envhub_fixed.system_end) and messages[0].role in ["system", "developer"] -%}
  {%- set text = messages[0].content if messages[0].content is string else messages[0].content | map(attribute="text") | join -%}
  {%- set rest = text[envhub_fixed.system | length :] -%}
  {%- if envhub_fixed.system_end is none -%}
    {%- set text = "" if text == envhub_fixed.system else text -%}
  {%- elif text.startswith(envhub_fixed.system) and rest.endswith(envhub_fixed.system_end) -%}
    {%- set text = rest[: (rest | length) - (envhub_fixed.system_end | length)] -%}
  {%- endif -%}
  {%- set messages = ([{"role": "system", "content": text}] if text or messages | length == 1 else []) + messages[1:] -%}
{%- endif -%}
{%- if envhub_fixed.blank_system and not tools and messages[0].role not in ["system", "developer"] -%}
  {%- set messages = [{"role": "system", "content": ""}] + messages -%}
{%- endif -%}
"""  # noqa: E501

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

ONE_SYSTEM_MESSAGE = _EACH.replace(
    "BODY",
    r"""  {%- if turn.role not in ["system", "developer"] -%}
    {%- set envhub.turns = envhub.turns + [turn] -%}
  {%- elif envhub.turns and envhub.turns[-1].role != "system" -%}
    {%- set envhub.turns = envhub.turns + [{"role": "user", "content": text}] -%}
  {%- else -%}
    {%- set text = envhub.turns[0].content ~ "\n\n" ~ text if envhub.turns else text -%}
    {%- set envhub.turns = [{"role": "system", "content": text}] -%}
  {%- endif -%}""",
)

ONE_CALL_A_TURN = _EACH.replace(
    "BODY",
    """  {%- if turn.tool_calls and turn.tool_calls | length > 1 -%}
    {%- set envhub.turns = envhub.turns + [dict(turn, tool_calls=turn.tool_calls[:1])] -%}
    {%- set envhub.waiting = turn.tool_calls[1:] -%}
  {%- elif turn.role == "tool" and envhub.waiting -%}
    {%- set envhub.turns = envhub.turns + [turn, {"role": "assistant", "content": "", "tool_calls": envhub.waiting[:1]}] -%}
    {%- set envhub.waiting = envhub.waiting[1:] -%}
  {%- else -%}
    {%- set envhub.turns = envhub.turns + [turn] -%}
  {%- endif -%}""",  # noqa: E501
)

ADD_FIRST_USER = """{%- set envhub_start = messages | map(attribute="role") | reject("eq", "system") | list -%}
{%- if (envhub_user_first and envhub_start[:1] != ["user"]) or "user" not in envhub_start -%}
  {%- set envhub_at = 1 if messages[0].role == "system" else 0 -%}
  {%- set messages = messages[:envhub_at] + [{"role": "user", "content": "."}] + messages[envhub_at:] -%}
{%- endif -%}
"""

# A macro cannot return a value, so each leaves its result in `out.value`.
FLATTEN_SCHEMAS = """{%- macro envhub_drop(given, key, out) -%}
  {%- set out.value = {} -%}
  {%- for name, value in given.items() if name != key -%}
    {%- set out.value = dict(out.value, **{name: value}) -%}
  {%- endfor -%}
{%- endmacro -%}
{%- macro envhub_flat(given, definitions, within, depth, out) -%}
  {%- set out.nodes = out.nodes + 1 -%}
  {%- if out.nodes > envhub_schema.most_nodes or depth > envhub_schema.deepest -%}
    {{- raise_exception("A tool's schema is too large to write out.") -}}
  {%- endif -%}
  {%- set my = namespace(schema=given if given is mapping else {}, next=none, within=within) -%}
  {%- if "$ref" in my.schema -%}
    {%- set name = my.schema["$ref"].split("/")[-1] -%}
    {{- envhub_drop(my.schema, "$ref", out) -}}
    {%- if name in definitions and name not in within -%}
      {%- set my.next = dict(definitions[name], **out.value) -%}
      {%- set my.within = within + [name] -%}
    {%- else -%}
      {%- set my.schema = dict(dict({"type": "object"}, **out.value), **{"same as": name}) -%}
    {%- endif -%}
  {%- endif -%}
  {%- if my.next is none and "type" in my.schema and my.schema["type"] is not string -%}
    {%- set my.options = [] -%}
    {%- for kind in my.schema["type"] -%}
      {%- set my.options = my.options + [{"type": kind}] -%}
    {%- endfor -%}
    {{- envhub_drop(my.schema, "type", out) -}}
    {%- set my.schema = dict(out.value, anyOf=my.options) -%}
  {%- endif -%}
  {%- for key in (["anyOf", "oneOf", "allOf"] | select("in", my.schema) | list)[:1] if my.next is none -%}
    {%- set listed = my.schema[key] -%}
    {%- set options = listed | rejectattr("type", "eq", "null") | list -%}
    {{- envhub_drop(my.schema, key, out) -}}
    {%- set my.schema = dict(out.value, nullable=true) if options | length < listed | length else out.value -%}
    {%- if options | length == 1 -%}
      {%- set my.next = dict(options[0], **my.schema) -%}
    {%- else -%}
      {%- set my.options = [] -%}
      {%- for option in options -%}
        {{- envhub_flat(option, definitions, within, depth + 1, out) -}}
        {%- set my.options = my.options + [out.value] -%}
      {%- endfor -%}
      {%- set kinds = my.options | selectattr("type") | map(attribute="type") | unique | join(" or ") -%}
      {%- set my.schema = dict(dict({"type": kinds}, **my.schema), **{key: my.options}) -%}
    {%- endif -%}
  {%- endfor -%}
  {%- if my.next is not none -%}
    {{- envhub_flat(my.next, definitions, my.within, depth + 1, out) -}}
  {%- else -%}
    {%- if "const" in my.schema -%}
      {{- envhub_drop(my.schema, "const", out) -}}
      {%- set my.schema = dict(out.value, enum=[my.schema["const"]]) -%}
    {%- endif -%}
    {%- set my.shown = {} -%}
    {%- set my.notes = {} -%}
    {%- for key, value in my.schema.items() -%}
      {%- set my.value = value -%}
      {%- if key == "properties" -%}
        {%- for name, inner in value.items() -%}
          {{- envhub_flat(inner, definitions, within, depth + 1, out) -}}
          {%- set my.value = dict(my.value, **{name: out.value}) -%}
        {%- endfor -%}
      {%- elif key == "prefixItems" -%}
        {%- set my.value = [] -%}
        {%- for inner in value -%}
          {{- envhub_flat(inner, definitions, within, depth + 1, out) -}}
          {%- set my.value = my.value + [out.value] -%}
        {%- endfor -%}
      {%- elif key in ["items", "additionalProperties"] and value is mapping -%}
        {{- envhub_flat(value, definitions, within, depth + 1, out) -}}
        {%- set my.value = out.value -%}
      {%- endif -%}
      {%- if key in envhub_schema.shown or (key == "enum" and my.schema["type"] == "string") -%}
        {%- set my.shown = dict(my.shown, **{key: my.value}) -%}
      {%- elif key not in envhub_schema.unsaid and not (key == "additionalProperties" and value is boolean) -%}
        {%- set my.notes = dict(my.notes, **{key: my.value}) -%}
      {%- endif -%}
    {%- endfor -%}
    {%- set described = ((my.schema["description"] or "") ~ " " ~ (my.notes | tojson)) | trim -%}
    {%- set out.value = dict(my.shown, description=described) if my.notes else my.shown -%}
  {%- endif -%}
{%- endmacro -%}
{%- set envhub = namespace(tools=[]) -%}
{%- for tool in tools or [] -%}
  {%- set given = tool.function.parameters or {} -%}
  {%- set out = namespace(nodes=0) -%}
  {{- envhub_flat(given, dict(given["definitions"] or {}, **(given["$defs"] or {})), [], 0, out) -}}
  {%- set envhub.tools = envhub.tools + [dict(tool, function=dict(tool.function, parameters=out.value))] -%}
{%- endfor -%}
{%- set tools = envhub.tools or none -%}
"""


def assign(name: str, value: object, unless_given: bool = False) -> str:
    literal = _literal(value)
    return f"{{%- set {name} = {f'{name} if {name} is defined else ' if unless_given else ''}{literal} -%}}\n"


def _literal(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
