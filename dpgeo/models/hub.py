"""Finds a model's files, in a folder or on the Hugging Face hub."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub

from dpgeo import checks

# What a release needs beside its weights. Like safetensors, none can hold code.
SIDE_FILES = (
  "generation_config.json",
  "special_tokens_map.json",
  "tokenizer.json",
  "tokenizer_config.json",
)


def locate(name: str) -> Path:
  """The folder `name`, or else the cached download of the hub model of that name."""
  folder = Path(name).expanduser()
  if name and folder.is_dir():
    return folder
  if not name or folder.is_absolute() or name.startswith(".") or name.count("/") > 1:
    raise checks.UsageError(
      f"The model {name!r} is not a folder. Give a folder saved by transformers, or a "
      "hub name such as 'openai-community/gpt2'."
    )
  patterns = ["config.json", "model*.safetensors", "model.safetensors.index.json"]
  try:
    return Path(
      huggingface_hub.snapshot_download(name, allow_patterns=[*patterns, *SIDE_FILES])
    )
  except (OSError, ValueError) as error:
    raise checks.UsageError(
      f"The model {name!r} is not a folder, and could not be fetched from the Hugging "
      f"Face hub ({type(error).__name__}). Check the name and the network; for a gated "
      "model, accept its terms and run `hf auth login`."
    ) from error


def weight_files(folder: Path) -> list[Path]:
  """The safetensors files of the model in `folder`."""
  index = folder / "model.safetensors.index.json"
  if (folder / "model.safetensors").exists() or not index.exists():
    return [folder / "model.safetensors"]
  return [
    folder / name for name in sorted(set(read_json(index)["weight_map"].values()))
  ]


def read_json(path: Path) -> dict[str, Any]:
  """One of a model's JSON files."""
  try:
    return json.loads(path.read_text(encoding="utf-8-sig"))
  except (OSError, ValueError) as error:
    raise unreadable(path, error) from error


def unreadable(path: Path, error: Exception) -> checks.UsageError:
  """The error for a model's file that is missing or damaged."""
  cause = f"cannot be read ({error})" if path.exists() else "is missing"
  return checks.UsageError(
    f"{path} {cause}. A model's folder needs config.json, tokenizer.json and "
    "safetensors weights: download it again, or write it with transformers' "
    "save_pretrained."
  )
