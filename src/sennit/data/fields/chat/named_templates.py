"""Chat templates that a config can ask for by name or by file."""

from pathlib import Path

from sennit.config.settings import absolute, invalid
from sennit.errors import first_line, listing, quote

_CHATML_TOOLS = r"""
{%- set has_system = messages[0].role == 'system' -%}
{%- if has_system or tools -%}
  {{- '<|im_start|>system\n' + (messages[0].content if has_system else '') -}}
  {%- if tools -%}
    {{- '\n\n' if has_system -}}
    {{- 'You can call these tools:\n<tools>\n' -}}
    {%- for tool in tools -%}{{- (tool.function or tool) | tojson + '\n' -}}{%- endfor -%}
    {{- '</tools>\nWrite a call as <tool_call>\n{"name": ..., "arguments": {...}}\n</tool_call>' -}}
  {%- endif -%}
  {{- '<|im_end|>\n' -}}
{%- endif -%}
{%- for message in (messages[1:] if has_system else messages) -%}
  {{- '<|im_start|>' + message.role + '\n' + (message.content or '') -}}
  {%- for call in message.tool_calls or [] -%}
    {{- '\n' if message.content or not loop.first -}}
    {{- '<tool_call>\n' + {'name': call.function.name, 'arguments': call.function.arguments} | tojson -}}
    {{- '\n</tool_call>' -}}
  {%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt -}}
""".strip()

TEMPLATES = {"chatml-tools": _CHATML_TOOLS}


def template_text(template: object) -> object:
    """Returns the Jinja text, so that a saved model depends on no file, nor on what a name means in a later release."""
    if not isinstance(template, str) or not template or "{{" in template or "{%" in template:
        return template
    if template in TEMPLATES:
        return TEMPLATES[template]
    fix = f"give a template's text, the path of its file, or {listing(TEMPLATES)}."
    try:
        text = Path(absolute(template)).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise invalid(f"is {quote(template)}, which is no template and no file: {first_line(error)}.", fix) from error
    if "{{" not in text or text.lstrip().startswith('{"'):
        raise invalid(f"names the file {quote(template)}, which holds no Jinja template.", fix)
    return text
