"""Writes a trained model for transformers, or its adapters for PEFT."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax import nnx

from dpgeo import checks
from dpgeo.models import hub
from dpgeo.models.families import FAMILIES, Family
from dpgeo.models.lora import LoRA
from dpgeo.models.pretrained import Pretrained


def save_pretrained(pretrained: Pretrained, folder: str | Path) -> None:
  """Writes `pretrained.model` and its tokenizer to `folder` in Hugging Face's format.

  A model with adapters becomes a PEFT adapter for the original base model; any other
  becomes a whole model.
  """
  folder = Path(folder)
  if folder.is_dir() and any(folder.iterdir()):
    raise checks.UsageError(f"{folder} is not empty. Save the model to a new folder.")
  folder.mkdir(parents=True, exist_ok=True)
  family = FAMILIES[pretrained.config["model_type"]]
  adapters = {
    family.module_name(path[:-1]): module
    for path, module in nnx.iter_modules(pretrained.model)
    if isinstance(module, LoRA)
  }
  if adapters:
    _save_adapters(adapters, pretrained.name, family, folder)
  else:
    _save_model(pretrained, family, folder)
  for name in hub.SIDE_FILES:
    if (pretrained.folder / name).exists():
      shutil.copyfile(pretrained.folder / name, folder / name)


def _save_model(pretrained: Pretrained, family: Family, folder: Path) -> None:
  tensors = {
    family.tensor_name(path): family.orient(path, weight[...])
    for path, weight in nnx.to_flat_state(nnx.state(pretrained.model))
  }
  config = {k: v for k, v in pretrained.config.items() if k != "torch_dtype"}
  _write(folder, "", tensors, config | {"dtype": "float32"})


def _save_adapters(
  adapters: dict[str, LoRA], base: str, family: Family, folder: Path
) -> None:
  tensors, ranks = {}, {}
  for name, adapter in adapters.items():
    a, b = adapter.difference()
    tensors[f"base_model.model.{name}.lora_A.weight"] = a.T
    tensors[f"base_model.model.{name}.lora_B.weight"] = adapter.scale * b.T
    ranks[name] = len(b)
  # The scale is in B, so each α equals its rank.
  rank = max(ranks.values())
  others = {name: r for name, r in ranks.items() if r != rank}
  config = {
    "peft_type": "LORA",
    "task_type": "CAUSAL_LM",
    "base_model_name_or_path": base,
    "target_modules": list(adapters),
    "r": rank,
    "lora_alpha": rank,
    "rank_pattern": others,
    "alpha_pattern": others,
    "fan_in_fan_out": not family.transposed,
    "inference_mode": True,
  }
  _write(folder, "adapter_", tensors, config)


def _write(
  folder: Path, prefix: str, tensors: dict[str, Any], config: dict[str, Any]
) -> None:
  settings, weights = (
    folder / f"{prefix}config.json",
    folder / f"{prefix}model.safetensors",
  )
  settings.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
  arrays = {name: np.ascontiguousarray(x, np.float32) for name, x in tensors.items()}
  safetensors.numpy.save_file(arrays, weights, metadata={"format": "pt"})
  shutil.copymode(settings, weights)  # safetensors would leave it to its owner alone.
