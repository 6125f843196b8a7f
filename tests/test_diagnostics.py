import json

import numpy as np
import pytest
from matplotlib import figure, image

import dpgeo
from dpgeo import diagnostics
from dpgeo.diagnostics import curves
from dpgeo.experiments import cli

M, N, RANK, TAU = 48, 32, 4, 1 / 64
SCALES = np.array([1 / 16, 1 / 4, 1, 4])


@pytest.fixture(scope="module")
def gauge():
  return diagnostics.measure_gauge(scales=SCALES, draws=128)


@pytest.fixture(scope="module")
def floor():
  return diagnostics.measure_floor(sizes=(0.1, 10, 1e3), conditions=(1, 1e5), draws=16)


@pytest.fixture(scope="module")
def muon():
  return diagnostics.measure_muon(rhos=(0.004, 0.008), steps=(5,), draws=4096)


def measured(curve):
  return np.array(curve["measured"])


def assert_on_closed_form(curve, precision, slack=0.0):
  """Within four standard errors, which are themselves below `precision`."""
  exact, error = np.array(curve["closed_form"]), np.array(curve["standard_error"])
  np.testing.assert_array_less(error, precision * exact)
  np.testing.assert_array_less(abs(measured(curve) - exact), 4 * error + slack * exact)


def test_standard_errors_are_the_spread_of_repeated_estimates():
  samples = np.random.default_rng(0).chisquare(9, size=(2000, 50))
  for estimate in (curves.mean, lambda x: curves.mean(x).root()):
    values, errors = np.transpose([estimate(x) for x in samples])
    assert errors.mean() == pytest.approx(values.std(), rel=0.05)


@pytest.mark.parametrize("method", ["dp_sgd", "dp_adam", "tangent_sgd"])
def test_one_step_follows_the_closed_forms_in_every_gauge(gauge, method):
  for quantity, curve in gauge["methods"][method].items():
    if (method, quantity) != ("dp_adam", "update_norm"):
      assert_on_closed_form(curve, precision=0.03)


def test_the_closed_forms_of_the_noise_are_the_paper_s(gauge):
  norm_sq, eta = sum(gauge["settings"]["singular_values"]), 0.02
  factors, tangent = (
    gauge["methods"][name]["noise_energy"]["closed_form"]
    for name in ("dp_sgd", "tangent_sgd")
  )
  linear = TAU**2 * norm_sq * (M / SCALES**2 + N * SCALES**2)
  assert factors - linear == pytest.approx(eta**2 * TAU**4 * M * N * RANK, rel=1e-4)
  assert tangent == pytest.approx([TAU**2 * RANK * (M + N - RANK)] * 4)


def test_only_prism_s_step_is_the_same_in_every_gauge(gauge):
  for name, method in gauge["methods"].items():
    for quantity in ("update_norm", "noise_energy"):
      spread = measured(method[quantity]).max() / measured(method[quantity]).min()
      assert spread > 10 if name.startswith("dp_") else spread < 1.0001, name


@pytest.mark.parametrize("sweep", ["against_size", "against_condition"])
@pytest.mark.parametrize("kind", ["none", "constant", "gram"])
def test_amplification_follows_its_closed_form(floor, sweep, kind):
  # The closed form leaves out the scatter of Ŵ about its mean.
  assert_on_closed_form(floor[sweep][kind], precision=0.03, slack=0.005)


def test_only_the_constant_floor_bounds_the_amplification(floor):
  none, constant, gram = map(measured, floor["against_size"].values())
  assert constant[0] == pytest.approx(none[0])  # It is idle while Z is small.
  assert constant[-1] == pytest.approx(1 / (0.5**0.5 * TAU), rel=1e-4)
  for unbounded in (none, gram):  # As the root of Z's size.
    assert unbounded[1:] / unbounded[:-1] == pytest.approx(10, rel=0.05)


def test_the_gram_floor_acts_only_on_unequal_singular_values(floor):
  none, _, gram = map(measured, floor["against_condition"].values())
  assert gram[0] == pytest.approx(none[0])
  assert gram[1] < none[1] / 10


def test_the_bias_of_the_paper_s_form_has_its_known_values(muon):
  plain, corrected = (m["bias"] for m in muon["against_rho"]["capped"].values())
  assert plain["measured"] == pytest.approx([0.020, 0.077], rel=0.05)
  known = corrected | {"closed_form": [0.0007, 0.01]}
  assert_on_closed_form(known, precision=0.4)
  assert corrected["closed_form"][0] == pytest.approx(0.0007, rel=0.1)


@pytest.mark.parametrize("normalization", ["capped", "frobenius"])
def test_the_bias_follows_its_leading_terms_and_one_draw_gets_worse(
  muon, normalization
):
  plain, corrected = muon["against_rho"][normalization].values()
  assert_on_closed_form(plain["bias"], precision=0.02, slack=0.08)
  assert_on_closed_form(corrected["bias"], precision=0.4, slack=0.1)
  assert all(measured(corrected["bias"]) < measured(plain["bias"]) / 4)
  assert all(measured(corrected["rms_error"]) > measured(plain["rms_error"]))


def test_the_distance_from_the_polar_factor_is_that_of_the_scalar_map(muon):
  for variants in muon["against_steps"].values():
    for curve in variants.values():
      assert curve["measured"] == pytest.approx(curve["closed_form"], abs=1e-5)
    assert len({round(curve["measured"][0], 3) for curve in variants.values()}) == 4


def test_a_seed_repeats_a_measurement_and_another_changes_it(gauge):
  first, again, other = (
    data["methods"]["dp_sgd"]["update_norm"]["measured"][0]
    for data in (
      gauge,
      diagnostics.measure_gauge(scales=SCALES[:1], draws=128),
      diagnostics.measure_gauge(scales=SCALES[:1], draws=128, seed=1),
    )
  )
  assert first == again != other


@pytest.fixture
def stored(monkeypatch, gauge, floor, muon):
  """Gives the command the measurements above, and lists the seeds that it asks for."""
  results, seeds = {"gauge": gauge, "floor": floor, "muon": muon}, []
  for name, data in results.items():
    monkeypatch.setattr(
      diagnostics, f"measure_{name}", lambda seed, x=data: seeds.append(seed) or x
    )
  return results, seeds


def test_the_command_writes_each_figure_and_its_numbers(
  stored, tmp_path, monkeypatch, capsys
):
  monkeypatch.chdir(tmp_path)
  assert cli.main(["diagnose"]) == 0
  folder, (results, _) = tmp_path / "runs" / "diagnostics", stored
  for name, data in results.items():
    assert json.loads((folder / f"{name}.json").read_text(encoding="utf-8")) == data
    assert image.imread(folder / f"{name}.png").std() > 0.05
  bias = results["muon"]["against_rho"]["capped"]["plain"]["bias"]["measured"]
  assert f"{bias[0]:9.3g}{bias[1]:9.3g}" in capsys.readouterr().out


def test_the_command_can_draw_one(stored, tmp_path, monkeypatch):
  monkeypatch.setattr(diagnostics, "draw_floor", lambda _: figure.Figure((1, 1)))
  assert cli.main(["diagnose", "--only=floor", "--seed=3", f"--output={tmp_path}"]) == 0
  assert {path.name for path in tmp_path.iterdir()} == {"floor.json", "floor.png"}
  assert stored[1] == [3]


@pytest.mark.parametrize(
  ("flag", "message"),
  [
    ("--only=guage", "Did you mean 'gauge'?"),
    ("--only=", "Use one of: gauge, floor, muon"),
    ("--seed=-1", "--seed=-1 is invalid"),
    ("--output=", "Missing --output"),
    ("--output=file/below", "Give another --output"),
  ],
)
def test_wrong_flags_are_refused_before_any_work(
  flag, message, stored, tmp_path, monkeypatch, capsys
):
  monkeypatch.chdir(tmp_path)
  (tmp_path / "file").touch()
  assert cli.main(["diagnose", flag]) == 2
  assert message in capsys.readouterr().err
  assert (stored[1], [path.name for path in tmp_path.iterdir()]) == ([], ["file"])


@pytest.mark.parametrize(
  ("name", "arguments", "message"),
  [
    ("gauge", {"scales": []}, r"scales=\[\] .* list of numbers"),
    ("gauge", {"scales": 4}, "scales=4 .* list of numbers"),
    ("gauge", {"scales": [1, 0]}, "scales=0 "),
    ("gauge", {"draws": 1}, "draws=1 "),
    ("floor", {"conditions": [0.5]}, "conditions=0.5 "),
    ("floor", {"seed": -1}, "seed=-1 "),
    ("muon", {"rhos": [float("nan")]}, "rhos=nan "),
    ("muon", {"steps": [1.5]}, "steps=1.5 "),
  ],
)
def test_wrong_arguments(name, arguments, message):
  with pytest.raises(dpgeo.UsageError, match=message):
    getattr(diagnostics, f"measure_{name}")(**arguments)
