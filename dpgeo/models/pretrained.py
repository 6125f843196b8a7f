"""Loads a Hugging Face checkpoint into the decoder."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import safetensors
import tokenizers
from flax import nnx
from jax.typing import DTypeLike

from dpgeo import checks
from dpgeo.models import hub
from dpgeo.models.decoder import Decoder
from dpgeo.models.families import FAMILIES, Family


@dataclasses.dataclass(frozen=True)
class Pretrained:
  """A pretrained model, and where it came from.

  Attributes:
    name: the hub name or folder that was asked for.
    folder: holds its files.
    config: its config.json.
    model: the decoder, with its weights.
  """

  name: str
  folder: Path
  config: dict[str, Any] = dataclasses.field(repr=False)
  model: Decoder = dataclasses.field(repr=False)

  def tokenizer(self) -> tokenizers.Tokenizer:
    """The model's tokenizer."""
    path = self.folder / "tokenizer.json"
    try:
      return tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower.
      raise hub.unreadable(path, error) from error

  @property
  def eos_token_id(self) -> int:
    """The token that ends a text."""
    eos = self.config.get("eos_token_id")
    if not isinstance(eos, int) or not 0 <= eos < self.model.config.vocab_size:
      raise checks.UsageError(
        f"{self.folder / 'config.json'} has eos_token_id={eos!r}. Set it to the id of "
        "the token that ends a text."
      )
    return eos


def load_pretrained(
  name: str | Path,
  *,
  dtype: DTypeLike | None = None,
  weight_dtype: DTypeLike = jnp.float32,
) -> Pretrained:
  """Loads a model from a folder or the Hugging Face hub.

  Args:
    name: a folder, or a hub name such as "openai-community/gpt2".
    dtype: the type in which products run; by default bfloat16 on an accelerator and
      float32 on a CPU.
    weight_dtype: the type in which matrices are held. Trained ones must be float32;
      frozen ones can take `dtype` and half the memory.
  """
  folder = hub.locate(str(name))
  config = hub.read_json(folder / "config.json")
  checks.choice("model_type", config.get("model_type"), FAMILIES)
  family = FAMILIES[config["model_type"]]
  try:
    architecture = family.read_config(config)
  except KeyError as error:
    raise hub.unreadable(folder / "config.json", error) from error
  compute = default_dtype() if dtype is None else dtype
  model = nnx.eval_shape(lambda: Decoder(architecture, dtype=compute, rngs=nnx.Rngs(0)))
  _load_weights(model, folder, family, weight_dtype)
  return Pretrained(str(name), folder, config, model)


def default_dtype() -> DTypeLike:
  """bfloat16 on an accelerator, and float32 on a CPU."""
  return jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16


def _load_weights(
  model: Decoder, folder: Path, family: Family, dtype: DTypeLike
) -> None:
  """Fills an abstract model, one tensor at a time."""
  with contextlib.ExitStack() as stack:
    files: dict[str, tuple[Any, str]] = {}
    for path in hub.weight_files(folder):
      try:
        file = stack.enter_context(safetensors.safe_open(path, framework="flax"))
      except (OSError, safetensors.SafetensorError) as error:
        raise hub.unreadable(path, error) from error
      names = file.keys()
      files |= {name.removeprefix(family.prefix): (file, name) for name in names}

    for where, weight in nnx.to_flat_state(nnx.state(model)):
      name, shape = family.tensor_name(where), weight.get_value().shape
      file, stored = files.get(name.removeprefix(family.prefix), (None, None))
      tensor = None if file is None else family.orient(where, file.get_tensor(stored))
      if tensor is None or tensor.shape != shape:
        found = "is missing" if tensor is None else f"has shape {tensor.shape}"
        raise checks.UsageError(
          f"The tensor {name} in {folder} {found}, but config.json calls for one of "
          f"shape {shape}. Use the config.json that was saved with these weights."
        )
      weight.set_value(tensor.astype(dtype if tensor.ndim > 1 else jnp.float32))
