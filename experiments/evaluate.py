"""Scores a model on held-out records, and prints JSON. ε does not cover the scores.

  dpgeo evaluate --workdir=run
  dpgeo evaluate --workdir=run --data=test.csv --generate --beams=4 --output=texts.jsonl

The NLL is in nats per target token. --generate also decodes each prompt, and counts the
texts that equal their completion.
"""

import json
import math
import os
from typing import Any

from absl import flags

from dpgeo import UsageError, checks
from dpgeo.data.encoder import Encoder
from dpgeo.data.examples import Examples
from dpgeo.data.tasks import DataSettings
from dpgeo.evaluation.nll import held_out_nll
from dpgeo.evaluation.text_model import TextModel
from dpgeo.privacy.report import json_number
from dpgeo.training.folder import RunFolder

from . import command, inference

_FLAGS: tuple[command.Flag, ...] = (
  (flags.DEFINE_string, "data", None, "a file; by default the run's held-out records."),
  (flags.DEFINE_string, "data_dir", None, "a folder of benchmark files."),
  (flags.DEFINE_integer, "max_records", None, "score so many, evenly spaced."),
  (
    flags.DEFINE_integer,
    "max_length",
    None,
    "tokens in a record; by default the run's.",
  ),
  (flags.DEFINE_string, "loss", None, "completion or all; by default the run's."),
  (flags.DEFINE_bool, "generate", False, "also decode, as --output implies."),
)


def main(arguments: list[str]) -> None:
  values = command.define(*inference.MODEL_FLAGS, *_FLAGS, *inference.DECODING_FLAGS)
  command.parse(values, arguments, __doc__, [])
  inference.decoding(values)
  if values.max_records is not None:
    checks.integer("max_records", values.max_records)
  output = inference.new_output(values.output)

  model = inference.load(values, values.dtype)
  config = RunFolder(values.workdir).stored_config() if values.workdir else {}
  data = config.get("data", {})
  examples = _held_out(values, model, config).spread(values.max_records)
  decode = values.generate or output
  if decode and not examples.template.inputs:
    raise UsageError("These records have no prompt. Leave out --generate and --output.")
  corpus = model.corpus(
    examples,
    data.get("max_length") if values.max_length is None else values.max_length,
    values.loss or data.get("loss", "completion"),
    "held-out",
  )
  nll = held_out_nll(model.pretrained.model, corpus, values.batch_size)
  scores = {
    "records": len(examples),
    "target_tokens": int(corpus.tokens.is_target.sum()),
    "eval_nll": json_number(nll),
    "perplexity": json_number(math.exp(nll) if nll < 700 else math.inf),
  }
  if decode:
    texts = inference.complete(values, model, examples)
    wanted = map(Encoder(examples.template, model.vocabulary).completion, examples.rows)
    scores["exact_match"] = sum(map(str.__eq__, texts, wanted)) / len(texts)
    if output:
      inference.write_texts(output, examples, texts)
  print(json.dumps(scores, indent=2))


def _held_out(
  values: flags.FlagValues, model: TextModel, config: dict[str, Any]
) -> Examples:
  settings = DataSettings.of(config.get("data", {}), encoding=values.encoding)
  if source := values.data or settings.eval:
    return settings.read(source, model.template)
  folder = RunFolder(values.workdir or "")
  if settings.eval_share and folder.split.exists() if settings.train else settings.task:
    data_dir = values.data_dir or os.environ.get("DPGEO_DATA_DIR")
    if examples := settings.load(folder.split_secret(), data_dir).eval:
      return examples
  raise UsageError(
    "There are no held-out records, or private/ no longer says which they were. Name "
    "a file of them with --data."
  )


if __name__ == "__main__":
  raise SystemExit(command.run(main))
