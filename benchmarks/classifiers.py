"""Trains `classify` at its defaults on a public data set, and scores its test split.

    python benchmarks/classifiers.py DATA_DIR banking77 --epsilon 1 3 8
    python benchmarks/classifiers.py DATA_DIR banking77 --epsilon 1 3 8 --frozen
    python benchmarks/classifiers.py DATA_DIR sst2 --change lora.rank=0

Each run's settings, report, scores and predictions go to a folder of --export. A run
that was stopped goes on from its checkpoint in --workdir. --frozen is the baseline: a
private linear head from zero, on the same encoder's mean, with its rate tuned on
held-out training records.
"""

import argparse
import functools
import resource
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import dpgeo
from dpgeo import files, training
from dpgeo.configs import classify
from dpgeo.experiments import config_flag
from dpgeo.models import classifier_files
from dpgeo.settings.config import assign, read
from dpgeo.tasks.classification import head, held_out
from dpgeo.tasks.classification.job import Job
from dpgeo.tasks.classification.release import Classifier
from dpgeo.tasks.classification.summaries import summaries
from dpgeo.tasks.classification.texts import Texts
from dpgeo.tasks.text import labels, weights

# The training file, the test file, the two columns, and the labels.
SETS = {
  "banking77": ("train.csv", "test.csv", "text", "category", "categories.json"),
  "sst2": ("train.tsv", "dev.tsv", "sentence", "label", "0,1"),
}
_FROZEN_RATES = (0.1, 0.2, 0.4, 0.8, 1.6)
Part = tuple[np.ndarray, np.ndarray]  # Features and labels.


def configured(args: argparse.Namespace, epsilon: float) -> tuple[Any, str]:
  """The config, and the test file."""
  train, test, text, label, names = SETS[args.set]

  def file(name: str) -> str:
    return str(next((args.data_dir / args.set).glob(f"{name}*"), name))

  config = classify.get_config()
  data = {"train": file(train), "text": text, "label": label, "labels": file(names)}
  for name, value in data.items():
    assign(config, f"data.{name}", value)
  config.privacy.epsilon = epsilon
  config.model.name = args.model or config.model.name
  return config, file(test)


def trained(config: Any, test: str, run: Path, export: Path) -> dict[str, Any]:
  """Trains in `run`, or goes on there. Stores the results, and removes `run`."""
  resumed, began = run.exists(), time.monotonic()
  results = training.train(config, run)
  if not resumed:  # Or else these would be of the last part alone.
    results["minutes"] = round((time.monotonic() - began) / 60, 1)
    results["peak_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
  model = Classifier.load(run / "release")
  scores = held_out.score(model, held_out.find(model.columns, None, test, ""))
  export.mkdir(parents=True, exist_ok=True)
  shutil.copyfile(run / "release" / "privacy.json", export / "privacy.json")
  stored = files.read_json(run / "config.json")
  for name in ("train", "labels"):
    stored["data"][name] = Path(stored["data"][name]).name
  files.write_json(export / "config.json", stored)
  answers = (model.labels[i] + "\n" for i in scores.logits.argmax(axis=1))
  files.write_whole(export / "predictions.txt", "".join(answers))
  files.write_json(export / "results.json", results | {"test": scores.figures()})
  shutil.rmtree(run)
  return scores.figures()


def frozen_features(job: Job, test: str) -> list[Part]:
  """The training, held-out and test records, as unit vectors and labels."""
  loading = weights.loading(job.settings)
  body = classifier_files.load(job.settings.model.name, **loading).pretrained
  head.take_mean(body.model)
  examples = held_out.find(job.columns, None, test, "")
  longest = job.train.texts.corpus.max_length
  parts = [(texts, truth[1:]) for texts, truth in (job.train, job.held_out)]
  texts = Texts.of([row[:-1] for row in examples.rows], body, longest)
  parts.append((texts, labels.numbered(examples, job.labels, complete=True)))
  norm = body.model.config.width**0.5
  return [(summaries(body.model, texts) / norm, truth) for texts, truth in parts]


def head_trainer(
  plan: dpgeo.PrivacyPlan, optimizer: Callable[[Any], Any], part: Part, classes: int
) -> Callable[[float], np.ndarray]:
  """From a peak rate to a linear head. As in a run, held-out records add nothing."""
  (x, y), spare = part, plan.num_examples - len(part[0])
  data = np.pad(x, [(0, spare), (0, 0)]), np.pad(y, (0, spare))
  shape = optax.linear_schedule(1.0, 0, plan.steps)

  def loss(params: Any, example: Any) -> jax.Array:
    return -jax.nn.log_softmax(example[0] @ params["kernel"])[example[1]]

  @jax.jit
  def step(params: Any, state: Any, batch: Any, mask: Any, rate: float) -> Any:
    total = dpgeo.clipped_sum(loss, microbatch_size=256)(
      params, state, batch, mask=mask
    )
    updates, state = optimizer(lambda t: rate * shape(t)).update(total, state, params)
    return optax.apply_updates(params, updates), state

  def fitted(rate: float) -> np.ndarray:
    params = {"kernel": jnp.zeros((x.shape[1], classes))}
    state = optimizer(shape).init(params)
    for batch, mask in dpgeo.poisson_lots(plan, data):
      params, state = step(params, state, batch, mask, rate)
    return np.asarray(params["kernel"])

  return fitted


def accuracy(kernel: np.ndarray, part: Part) -> float:
  """Of a linear head."""
  return float(np.mean((part[0] @ kernel).argmax(axis=1) == part[1]))


def frozen(job: Job, parts: list[Part]) -> dict[str, Any]:
  """The baseline under the job's plan."""
  train, validation, test = parts
  adam = functools.partial(dpgeo.dp_adam, plan=job.plan, clip_norm=0.1, b1=0.6)
  fitted = head_trainer(job.plan, adam, train, len(job.labels))
  kernels = {rate: fitted(rate) for rate in _FROZEN_RATES}
  best = max(kernels, key=lambda rate: accuracy(kernels[rate], validation))
  return {"rate": best, "accuracy": accuracy(kernels[best], test)}


def main() -> None:
  parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
  )
  parser.add_argument("data_dir", type=Path)
  parser.add_argument("set", choices=SETS)
  parser.add_argument("--epsilon", type=float, nargs="+", default=[8.0])
  parser.add_argument("--model", help="by default the config's")
  parser.add_argument("--change", nargs="+", default=[], metavar="FIELD=VALUE")
  parser.add_argument("--frozen", action="store_true")
  parser.add_argument("--export", type=Path, default=Path("runs/classifiers"))
  parser.add_argument("--workdir", type=Path, default=Path("runs/unfinished"))
  args, parts = parser.parse_args(), None
  for epsilon in args.epsilon:
    config, test = configured(args, epsilon)
    for field, _, value in (change.partition("=") for change in args.change):
      assign(config, field, config_flag.literal(value))
    if args.frozen:
      config.privacy.bands = config.privacy.bands or 1
      job = Job.prepare(read(config), 0)
      found = frozen(job, parts := parts or frozen_features(job, test))
    else:
      name = Path(args.set, ",".join([*args.change, f"epsilon={epsilon:g}"]))
      found = trained(config, test, args.workdir / name, args.export / name)
    print(f"ε = {epsilon:g}: {found}", flush=True)


if __name__ == "__main__":
  main()
