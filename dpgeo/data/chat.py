"""A model's chat template, which is rendered in a sandbox and never sees a record."""

import json
import re
from collections.abc import Mapping

import jinja2.ext
import jinja2.sandbox

from dpgeo import checks

# For a model that has none.
PLAIN = (
  "{{ bos_token }}{% for m in messages %}{{ m.role | capitalize }}:{{ '\\n' }}"
  "{{ m.content }}{% if m.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}"
  "{% endfor %}{% if add_generation_prompt %}Assistant:{{ '\\n' }}{% endif %}"
)

_MARK = "\ue000{}\ue001"
_ROLES = (
  "the model's chat template refuses these roles ({}). Let user and assistant take "
  "turns, after at most one system message."
)


class ChatTemplate:
  """Finds the text that a template puts around the messages of given roles."""

  def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
    self._moves_thoughts = "</think>" in source
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
      trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols]
    )
    environment.globals |= {"raise_exception": _refuse, **special_tokens}
    environment.filters["tojson"] = json.dumps
    # These tags mark the assistant's text for transformers, and print nothing.
    source = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", source)
    source = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", source)
    try:
      self._template = environment.from_string(source)
    except jinja2.TemplateError as error:
      raise checks.UsageError(
        f"The model's chat template cannot be read ({error}). Use prompts and "
        "completions instead of messages."
      ) from error

  def check(self, contents: tuple[str, ...]) -> None:
    """Refuses contents that the template would have rearranged, had it seen them."""
    if self._moves_thoughts and any("</think>" in content for content in contents):
      raise ValueError(
        "a message has a <think> block, but dpgeo trains this model's chat template "
        "without thinking. Remove the block, or use prompts and completions."
      )

  def frame(self, roles: tuple[str, ...], *, ask: bool) -> list[str]:
    """The texts before, between and after the contents. `ask` opens the answer."""
    messages = [{"role": r, "content": _MARK.format(i)} for i, r in enumerate(roles)]
    try:
      text = self._template.render(
        messages=messages, add_generation_prompt=ask, enable_thinking=False
      )
    except Exception as error:  # A template can raise anything.
      raise ValueError(_ROLES.format(error)) from error
    parts = re.split(_MARK.format(r"(\d+)"), text)
    if parts[1::2] != [str(i) for i in range(len(roles))]:
      raise ValueError(_ROLES.format("it drops, repeats or reorders a message"))
    return parts[::2]


def _refuse(message: str) -> None:
  raise jinja2.TemplateError(message)
