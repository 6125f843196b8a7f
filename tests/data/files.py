"""Small files of records."""

import json
import lzma


def write_lines(path, records):
  path.write_text("".join(json.dumps(record) + "\n" for record in records))
  return str(path)


def chat(*contents, first=("user", "assistant")):
  roles = first * len(contents)
  return [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]


def unpacked(data_dir, name):
  plain = data_dir / name
  if plain.exists():
    return plain.read_bytes()
  return lzma.decompress((data_dir / f"{name}.xz").read_bytes())
