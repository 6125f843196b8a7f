"""Writes files so that a crash leaves the old one or the new one, never a part."""

import json
import os
from pathlib import Path
from typing import Any


def write_whole(path: Path, content: str | bytes) -> None:
  """Replaces `path` by `content` in one step."""
  partial = path.with_name(f".{path.name}.partial")
  with partial.open("wb") as file:
    file.write(content.encode("utf-8") if isinstance(content, str) else content)
    file.flush()
    os.fsync(file.fileno())
  partial.replace(path)


def write_json(path: Path, value: Any) -> None:
  """Writes strict JSON, which has no NaN or infinity."""
  text = json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False)
  write_whole(path, text + "\n")
