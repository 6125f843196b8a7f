"""Adds an adapter to its base model, and writes one whole model for transformers.

  dpgeo merge --workdir=run --output=merged

The guarantee is the adapter's, and its report and template are carried along.
"""

from absl import flags

from dpgeo.training import release

from . import command, inference


def main(arguments: list[str]) -> None:
  values = command.define(
    *inference.MODEL_FLAGS, (flags.DEFINE_string, "output", None, "a new folder.")
  )
  command.parse(values, arguments, __doc__, ["output"])
  output = inference.new_output(values.output)
  assert output is not None
  release.merge(inference.load(values, "float32"), output)
  print(f"Merged model: {output}")


if __name__ == "__main__":
  raise SystemExit(command.run(main))
