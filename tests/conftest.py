"""Settings and fixtures that all tests share."""

import gc
import json
import os
import random
import secrets
from pathlib import Path

import hypothesis
import jax
import pytest

# The tests' programs are tiny, and compile twice as fast without LLVM's optimiser.
# JAX 0.10's older emitters halve that again.
FLAGS = "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
if jax.__version_info__ < (0, 11):
  FLAGS += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", FLAGS)
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
# No test reads what another run compiled, or leaves it in the user's home.
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
jax.config.update("jax_enable_compilation_cache", False)
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Tracing makes many small objects, and each full collection walks all of JAX's caches.
gc.set_threshold(50_000)

hypothesis.settings.register_profile(
  "seeded", derandomize=True, database=None, deadline=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
  parser.addoption(
    "--rotate",
    type=int,
    help="with -m exhaustive, runs the eighth of the tests that this number picks",
  )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
  if (turn := config.getoption("rotate")) is not None:
    items[:] = items[turn % 8 :: 8]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
  """A test draws the same secrets each time, so that no rare noise can fail it."""
  stream = random.Random(item.nodeid)
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr(secrets, "token_bytes", stream.randbytes)
    patch.setattr(secrets, "randbits", stream.getrandbits)
    return (yield)


@pytest.fixture
def data_dir():
  if not os.environ.get("DPGEO_DATA_DIR"):
    pytest.skip("DPGEO_DATA_DIR is not set")
  return Path(os.environ["DPGEO_DATA_DIR"])


def off_the_cpu():
  """Programs take an accelerator's form. None is shared with other tests."""
  jax.clear_caches()
  with pytest.MonkeyPatch.context() as patch:
    patch.setattr("dpgeo.on_cpu.is_backend", lambda: False)
    yield
  jax.clear_caches()


as_on_an_accelerator = pytest.fixture(off_the_cpu, name="as_on_an_accelerator")
all_as_on_an_accelerator = pytest.fixture(
  off_the_cpu, name="all_as_on_an_accelerator", scope="module"
)


@pytest.fixture
def excerpts(data_dir, tmp_path, monkeypatch):
  """A data folder with the start of each file."""
  from dpgeo.data.benchmarks import arithmetic, glue
  from tests.data.files import unpacked

  for path in data_dir.glob("*/**/*.*"):
    name = str(path.relative_to(data_dir)).removesuffix(".xz")
    content = unpacked(data_dir, name)
    if name.endswith(".json"):
      content = json.dumps(json.loads(content)[:30]).encode()
    else:
      content = b"".join(content.splitlines(keepends=True)[:40])
    if "math_10k" not in name:
      (copy := tmp_path / "files" / name).parent.mkdir(parents=True, exist_ok=True)
      copy.write_bytes(content)
  monkeypatch.setattr(glue, "TRAINING_EACH", 20)
  monkeypatch.setattr(glue, "VALIDATION_EACH", 5)
  monkeypatch.setattr(arithmetic, "VALIDATION_QUESTIONS", 5)
  return tmp_path / "files"


@pytest.fixture(scope="session")
def tiny_gpt2(tmp_path_factory):
  from tests.tiny_model import write_tiny_gpt2

  return write_tiny_gpt2(tmp_path_factory.mktemp("tiny-gpt2"))


@pytest.fixture(scope="session")
def long_gpt2(tmp_path_factory):
  """With room for the benchmarks' prompts, which its small vocabulary makes long."""
  from tests.tiny_model import write_tiny_gpt2

  return write_tiny_gpt2(tmp_path_factory.mktemp("long-gpt2"), positions=1024)
