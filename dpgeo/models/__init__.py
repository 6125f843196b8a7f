"""Flax NNX language models: one decoder, LoRA, decoding, import and export."""

from dpgeo.models.config import DecoderConfig
from dpgeo.models.decoder import Decoder
from dpgeo.models.decoding import Decoding, generate
from dpgeo.models.export import save_pretrained
from dpgeo.models.lora import LoRA, add_lora
from dpgeo.models.pretrained import Pretrained, load_pretrained
from dpgeo.models.rotary import Rotary
from dpgeo.models.sharding import make_mesh

__all__ = [
  "Decoder",
  "DecoderConfig",
  "Decoding",
  "LoRA",
  "Pretrained",
  "Rotary",
  "add_lora",
  "generate",
  "load_pretrained",
  "make_mesh",
  "save_pretrained",
]
