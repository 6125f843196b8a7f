"""Text canaries: random records, of which a fair coin puts half into one real run."""

import dataclasses
import time
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float
from ml_collections import ConfigDict

from dpgeo import checks
from dpgeo.auditing import bounds
from dpgeo.auditing.result import Audit
from dpgeo.data.tokens import Corpus, Tokens
from dpgeo.evaluation.nll import example_loss
from dpgeo.evaluation.text_model import TextModel
from dpgeo.models.decoder import Decoder
from dpgeo.training.config import check_config
from dpgeo.training.folder import RunFolder
from dpgeo.training.job import Job
from dpgeo.training.run import carry_out

_LENGTH, _AT_ONCE = 16, 32


def audit_texts(
  config: ConfigDict,
  workdir: str | Path,
  *,
  canaries: int = 1000,
  confidence: float = 0.95,
  seed: int = 0,
  data_dir: str | Path | None = None,
) -> Audit:
  """Trains `config` with canaries, and looks for them in the release.

  A canary's score is the fall in its NLL. The run spends ε like any other on the
  config's records, and resumes like one.

  Args:
    config: the settings of `dpgeo.training.train`.
    workdir: the run's folder.
    canaries: how many are made. Those left out stay in the plan as empty records.
    confidence: the chance that the bound is true.
    seed: draws the canaries and the coins.
    data_dir: a folder of benchmark files.
  """
  checks.integer("canaries", canaries, minimum=50)
  rng = np.random.default_rng(checks.integer("seed", seed, minimum=0))
  bounds.check(confidence)
  check_config(config)
  if jax.process_count() > 1:
    raise checks.UsageError("An audit runs in one process. Start just one.")
  began, folder = time.monotonic(), RunFolder(workdir)
  split_secret = folder.split_secret()
  job = Job.prepare(config, data_dir, split_secret, spare_units=canaries)
  if (epochs := job.plan.steps * job.plan.sampling_rate) < 1:
    checks.notify(
      f"Warning: a canary is drawn {epochs:.2g} times on average, so this audit can "
      "find little. Raise train.steps or privacy.lot_size, or use fewer records."
    )
  made, chosen = _canaries(job, canaries, rng), rng.random(canaries) < 0.5

  def nll(name: str | Path) -> Float[np.ndarray, " canaries"]:
    settings = job.config.model
    loaded = TextModel.load(
      name, settings.dtype, None, settings.ignore_options, job.mesh
    )
    return _nll(loaded.pretrained.model, made)

  results = carry_out(_planted(job, made, chosen), config, folder, split_secret, began)
  scores = nll(job.config.model.name) - nll(folder.release)
  included, excluded = scores[chosen], scores[~chosen]
  return Audit(
    lower_bound=bounds.from_one_run(included, excluded, results["delta"], confidence),
    confidence=confidence,
    epsilon=float(results["epsilon"]),
    delta=results["delta"],
    scores_in=included,
    scores_out=excluded,
  )


def _canaries(job: Job, count: int, rng: np.random.Generator) -> Tokens:
  """Uniform tokens, which nothing else could teach. The second half are targets."""
  length = min(_LENGTH, job.train.max_length)
  tokens = job.outline.pretrained.model.config.vocab_size
  ids = rng.integers(0, tokens, (count, length), np.int32)
  return Tokens(ids, np.broadcast_to(np.arange(length) >= length // 2, ids.shape))


def _planted(job: Job, canaries: Tokens, chosen: np.ndarray) -> Job:
  """`job`, with the chosen canaries as its spare units."""
  (count, length), corpus = canaries.ids.shape, job.train
  numbers = np.arange(1, count + 1)
  joined: Corpus = dataclasses.replace(
    corpus,
    tokens=jax.tree.map(np.append, corpus.tokens, canaries),
    ends=np.append(corpus.ends, corpus.ends[-1] + length * numbers),
  )
  members = job.members.copy()
  members.reshape(len(members), -1)[-count:, 0] = chosen * (len(corpus) + numbers)
  return dataclasses.replace(job, train=joined, members=members)


def _nll(model: Decoder, canaries: Tokens) -> Float[np.ndarray, " canaries"]:
  @jax.jit
  def each(model: Decoder, canaries: Tokens) -> jax.Array:
    def one(canary: Tokens) -> jax.Array:
      return example_loss(model, canary, frozen_head=True)

    return jax.lax.map(one, canaries, batch_size=_AT_ONCE)

  return np.asarray(each(model, canaries), np.float64)
