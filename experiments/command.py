"""What every command shares: absl flags, --help, and errors as one plain message."""

import io
import sys
from collections.abc import Callable, Sequence

from absl import flags

from dpgeo.checks import UsageError


def run(
  main: Callable[[list[str]], None], arguments: Sequence[str] | None = None
) -> int:
  """Runs a command, by default on the process's arguments. Returns its exit status."""
  for stream in (sys.stdout, sys.stderr):
    if isinstance(stream, io.TextIOWrapper):  # Not every terminal can show ε.
      stream.reconfigure(errors="backslashreplace")
  try:
    main(list(sys.argv[1:] if arguments is None else arguments))
  except UsageError as error:
    print(f"dpgeo: {error}", file=sys.stderr)
    return 2
  except KeyboardInterrupt:
    print("\ndpgeo: interrupted. The same command resumes.", file=sys.stderr)
    return 130
  return 0


def parse(
  values: flags.FlagValues, arguments: list[str], usage: str | None, required: list[str]
) -> None:
  """Parses `arguments` into `values`, or prints the help and exits."""
  if {"-h", "--help"} & set(arguments):
    print(usage)
    for name in values:
      print(f"  --{name}: {values[name].help}")
    raise SystemExit(0)
  try:
    _, *extra = values(["dpgeo", *arguments])
  except flags.Error as error:
    raise UsageError(
      f"{' '.join(str(error).split()).rstrip('.')}. See --help."
    ) from error
  if extra:
    raise UsageError(f"{extra[0]!r} is not a flag. Write --name=value; see --help.")
  if missing := [f"--{name}" for name in required if values[name].value in (None, "")]:
    raise UsageError(f"Missing {', '.join(missing)}. See --help.")
