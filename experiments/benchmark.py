"""Measures speed and memory, with random weights and no download.

  dpgeo benchmark
  dpgeo benchmark --only=clipping --model=gpt2 --tokens=512 --lot_size=64

clipping    a batch's clipped sum over all weights: dpgeo, no privacy, and the peers
lora        the same for adapters
classifier  the same for an encoder's adapters and head
muon        the whole step of DP-Muon and DP-MuonBC, against DP-Adam's
prism       those of PRISM and prism_muon, against DP-AdamW's
noise       the noise under each generator and with bands, beside DP-Adam's whole step
run         dpgeo train from its launch, without and with the compilation cache
scaling     dpgeo train with ten times the batch, the records or the steps
decoding    beam search
sampling    texts of unequal lengths, as for dpgeo synthesize, beside transformers

The peers are an extra: pip install ".[peers]". Each suite writes NAME.md and NAME.json,
in place of any that are there.
"""

import dataclasses
import functools
from collections.abc import Collection
from typing import Any

from absl import flags

from dpgeo import UsageError, checks, files
from dpgeo.speed import decoding, measuring, peers, report, runs, sampling, steps
from dpgeo.speed.workloads import SHAPES, SIZES

from . import command

_FLAGS: tuple[command.Flag, ...] = (
  (flags.DEFINE_list, "only", None, "some suites, with commas; by default all."),
  (flags.DEFINE_list, "routes", None, f"some of {', '.join(peers.ROUTES)}."),
  (flags.DEFINE_string, "size", None, "cpu, gpu or smoke; by default the device's."),
  (flags.DEFINE_string, "model", None, f"{', '.join(SHAPES)}, a folder or a hub name."),
  (flags.DEFINE_integer, "tokens", None, "in each sequence; by default the size's."),
  (flags.DEFINE_integer, "lot_size", None, "by default the size's."),
  (flags.DEFINE_integer, "rank", None, "where adapters train; by default the size's."),
  (flags.DEFINE_string, "output", "runs/benchmark", "by default runs/benchmark."),
)


def main(arguments: list[str]) -> None:
  values = command.define(*_FLAGS)
  command.parse(values, arguments, __doc__, ["output"])
  names = _chosen("--only", values.only, SIZES["cpu"])
  routes = _chosen("--routes", values.routes, peers.ROUTES)
  if values.size is not None:
    checks.choice("--size", values.size, SIZES)
  machine = _machine()
  size = values.size or ("cpu" if machine["backend"] == "cpu" else "gpu")
  fields = [f for f in ("model", "tokens", "lot_size") if values[f].value is not None]
  given = {field: getattr(values, field) for field in fields}
  workloads = {name: dataclasses.replace(SIZES[size][name], **given) for name in names}
  for name, workload in workloads.items():
    if workload.ranks and values.rank is not None:
      ranks = (checks.integer("--rank", values.rank),)
      workloads[name] = dataclasses.replace(workload, ranks=ranks)
    if workload.classifies != (name == "classifier") and name != "clipping":
      wanted = "a decoder" if workload.classifies else "an encoder"
      if values.only:
        raise UsageError(f"The suite {name} times {wanted}. Give another --model.")
      names.remove(name)
  output = command.output_folder(values.output)

  compare = functools.partial(peers.compare, backend=machine["backend"], routes=routes)
  suites: dict[str, Any] = {
    "clipping": compare,
    "lora": compare,
    "classifier": compare,
    "muon": steps.muon,
    "prism": steps.prism,
    "noise": steps.noise,
    "run": runs.cold_and_cached,
    "scaling": runs.scaling,
    "decoding": decoding.beam_search,
    "sampling": functools.partial(sampling.compare, backend=machine["backend"]),
  }
  print(report.heading(machine), flush=True)
  for name in names:
    workload = workloads[name]
    rows: list[dict[str, Any]] = []
    try:
      rows.extend(suites[name](workload))
    except (measuring.Failed, UsageError) as error:  # The rows before it are kept.
      rows.append({"not measured": str(error)})
    machine["dtype"] = workload.dtype(machine["backend"])
    table = report.section(name, workload, machine["dtype"], rows)
    print(table, flush=True)
    stored = {"format_version": report.FORMAT_VERSION, "machine": machine}
    stored |= {"workload": dataclasses.asdict(workload), "rows": rows}
    with command.writing(output):
      files.write_json(output / f"{name}.json", stored)
      files.write_whole(output / f"{name}.md", f"{table}\n{report.heading(machine)}")


def _chosen(flag: str, names: list[str] | None, known: Collection[str]) -> list[str]:
  for name in names or []:
    checks.choice(flag, name, known)
  return list(dict.fromkeys(names or known))


def _machine() -> dict[str, Any]:
  try:
    return measuring.isolated(report.machine)
  except measuring.Failed as error:
    raise UsageError(f"JAX did not start: {error}. Check its installation.") from None


if __name__ == "__main__":
  raise SystemExit(command.run(main))
