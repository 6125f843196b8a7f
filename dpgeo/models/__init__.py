"""Flax NNX language models: one decoder, LoRA, and Hugging Face import and export."""

from dpgeo.models.config import DecoderConfig
from dpgeo.models.decoder import Decoder
from dpgeo.models.export import save_pretrained
from dpgeo.models.lora import LoRA, add_lora
from dpgeo.models.pretrained import Pretrained, load_pretrained

__all__ = [
  "Decoder",
  "DecoderConfig",
  "LoRA",
  "Pretrained",
  "add_lora",
  "load_pretrained",
  "save_pretrained",
]
