"""How a record's columns become a prompt and a completion."""

import dataclasses
import functools
import re
from pathlib import Path
from typing import Self

from dpgeo import checks, files
from dpgeo.data.formats.record import column_key

FILE = "prompt_template.json"
FORMAT_VERSION = 1
EOS = "<eos>"  # In a template, the model's own end token.

_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Template:
  """Texts with `{column}` fields, or the name of a column of chat messages.

  Attributes:
    prompt: what the model is given.
    completion: what it should write. The model's end token follows.
    prompt_without_input: replaces `prompt` where the column `input` is absent or blank.
    messages: the column of messages, which the model's chat template lays out.
  """

  prompt: str = ""
  completion: str = ""
  prompt_without_input: str = ""
  messages: str = ""

  @classmethod
  def from_settings(cls, prompt: str, completion: str, messages: str) -> Self | None:
    """The template that column names or texts describe, or None if there are none."""
    if messages and (prompt or completion):
      raise checks.UsageError(
        "data.messages is set with data.prompt or data.completion. Use one layout."
      )
    if messages:
      return cls(messages=column_key(messages))
    if not (prompt or completion):
      return None
    before, after = _as_text(prompt, "\n"), _as_text(completion, "")
    kept = before.rstrip(" ")  # Tokenizers join a space to the word after it.
    template = cls(prompt=kept, completion=before[len(kept) :] + after)
    if not fields(template.completion):
      raise checks.UsageError(
        f"data.completion={completion!r} names no column. Give the column that the "
        "model should write, or a template such as '{diagnosis}: {plan}'."
      )
    return template

  @functools.cached_property
  def inputs(self) -> tuple[str, ...]:
    """The columns of the prompt."""
    return (self.messages,) if self.messages else fields(self.prompt)

  @functools.cached_property
  def columns(self) -> tuple[str, ...]:
    """All the columns, the prompt's first."""
    return tuple(dict.fromkeys(self.inputs + fields(self.completion)))

  @functools.cached_property
  def required(self) -> tuple[str, ...]:
    """The columns that every record must have."""
    optional = "input" if self.prompt_without_input else None
    return tuple(name for name in self.columns if name != optional)

  def save(self, folder: Path, eos: str) -> None:
    """Writes the template, with `eos` spelt out."""
    texts = {k: v.replace(EOS, eos) for k, v in dataclasses.asdict(self).items()}
    files.write_json(folder / FILE, {"format_version": FORMAT_VERSION, **texts})

  @classmethod
  def from_json(cls, stored: dict[str, object]) -> Self:
    """The template that `save` wrote."""
    texts = {f.name: stored.get(f.name) for f in dataclasses.fields(cls)}
    strings = {name: text for name, text in texts.items() if isinstance(text, str)}
    if stored.get("format_version") != FORMAT_VERSION or strings != texts:
      raise checks.UsageError(
        f"{FILE} is damaged, or from a newer dpgeo. Restore it, or upgrade dpgeo."
      )
    return cls(**strings)


def parse(text: str) -> list[str]:
  """Literal texts, with the key of a column between each two."""
  parts, end = [""], 0
  for match in _FIELD.finditer(text):
    parts[-1] += text[end : match.start()]
    if len(match[0]) == 1:
      raise checks.UsageError(
        f"The template {text!r} has a stray {match[0]}. Write a column as {{name}}, "
        "and double a brace that is text."
      )
    if match[1]:
      parts += [column_key(match[1]), ""]
    else:
      parts[-1] += match[0][0]
    end = match.end()
  parts[-1] += text[end:]
  return parts


def fields(text: str) -> tuple[str, ...]:
  """The columns that a text names."""
  return tuple(dict.fromkeys(parse(text)[1::2]))


def _as_text(setting: str, end: str) -> str:
  if setting and not re.search("[{}]", setting):
    return f"{{{setting}}}{end}"
  return setting.replace("\\n", "\n")  # As it is typed in a shell.


PAIR = Template(prompt="{prompt}\n", completion="{completion}")
TEXT = Template(completion="{text}")
INSTRUCTION = Template(
  prompt="### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n",
  prompt_without_input="### Instruction:\n{instruction}\n\n### Response:\n",
  completion="{output}",
)
LAYOUTS = (Template(messages="messages"), PAIR, INSTRUCTION, TEXT)
