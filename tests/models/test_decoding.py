import jax
import numpy as np
import pytest

import dpgeo
from dpgeo.models import Decoding, generate
from tests.helpers import KEY
from tests.models import oracle
from tests.models.oracle import IDS, load, load_ours, ours, save_random

PROMPTS = [IDS[i : i + n].tolist() for i, n in enumerate([9, 1, 20, 3, 14, 6])]


@pytest.fixture(scope="module")
def model(tiny_gpt2):
  return load_ours(tiny_gpt2).model


@pytest.mark.parametrize("name", oracle.FAMILIES)
def test_greedy_and_beam_search_match_transformers_past_the_window(name, tmp_path):
  pretrained, reference = load_ours(save_random(name, tmp_path)), load(tmp_path)
  greedy, searched = (
    oracle.assert_same_tokens(pretrained, reference, PROMPTS, 12, beams)
    for beams in (1, 3)
  )
  assert max(map(len, greedy)) == max(map(len, searched)) == 12


@pytest.mark.parametrize(
  ("beams", "more"),
  [(1, {}), (4, {}), (4, {"length_penalty": 0.0}), (2, {"length_penalty": 2.0})],
)
def test_hypotheses_that_end_early_match_transformers(beams, more, tmp_path):
  pretrained, reference = load_ours(save_random("llama", tmp_path)), load(tmp_path)
  stops = np.argsort(-ours(pretrained.model).mean(axis=0))[3:15].tolist()
  prompts = [IDS[i : i + 4].tolist() for i in range(16)]
  found = oracle.assert_same_tokens(
    pretrained, reference, prompts, 12, beams, stops, **more
  )
  assert len({len(tokens) for tokens in found}) > 2


def test_a_cache_that_grows_and_a_head_in_slices_match_transformers(
  tmp_path, monkeypatch
):
  monkeypatch.setattr("dpgeo.models.decoding._FIRST_ROOM", 3)
  monkeypatch.setattr("dpgeo.models.decoding._SLICE", 200)
  pretrained, reference = load_ours(save_random("gpt2", tmp_path)), load(tmp_path)
  found = oracle.assert_same_tokens(pretrained, reference, PROMPTS[:5], 11, 3)
  assert max(map(len, found)) == 11


def test_progress_counts_each_prompt_once(model):
  counts = []
  generate(
    model, PROMPTS, Decoding(max_new_tokens=1), batch_size=4, progress=counts.append
  )
  assert counts == [4, 2]


@pytest.mark.parametrize(
  "options", [{"top_k": 6}, {"top_p": 0.3}, {"top_k": 8, "top_p": 0.7}]
)
def test_samples_follow_transformers_distribution(model, options):
  scores = oracle.torch.tensor(ours(model)[2:3] / 0.5)
  for name, warper in (("top_k", "TopKLogitsWarper"), ("top_p", "TopPLogitsWarper")):
    if name in options:
      scores = getattr(oracle.transformers, warper)(options[name])(None, scores)
  expected = scores.softmax(-1)[0].numpy()
  decoding = Decoding(max_new_tokens=1, temperature=0.5, **options)
  drawn = generate(model, [IDS[:3]] * 4000, decoding, key=KEY, batch_size=1000)
  shares = np.bincount(np.ravel(drawn), minlength=400) / 4000
  np.testing.assert_array_equal(shares > 0, expected > 0)
  assert np.abs(shares - expected).max() < 0.03


def test_a_key_fixes_the_samples_whatever_the_batch(model):
  decoding = Decoding(max_new_tokens=8, temperature=1.0)
  drawn = generate(model, PROMPTS, decoding, key=KEY)
  assert generate(model, PROMPTS, decoding, key=KEY, batch_size=4) == drawn
  assert generate(model, PROMPTS, decoding, key=jax.random.key(1)) != drawn
  assert generate(model, PROMPTS, decoding) != generate(model, PROMPTS, decoding)


def test_decoding_stops_at_the_end_of_the_context(model):
  found = generate(model, [[5] * 125, [5] * 3], Decoding(max_new_tokens=6))
  assert [len(tokens) for tokens in found] == [3, 6]
  with pytest.raises(dpgeo.UsageError, match="Prompt 2 has 128 tokens"):
    generate(model, [[5], [5] * 128])


@pytest.mark.parametrize(
  ("options", "message"),
  [
    ({"beams": 2, "temperature": 1.0}, "Set one of them"),
    ({"top_p": 0.9}, "Set a temperature"),
    ({"max_new_tokens": 0}, "max_new_tokens=0"),
  ],
)
def test_settings_that_would_be_ignored_are_refused(options, message):
  with pytest.raises(dpgeo.UsageError, match=message):
    Decoding(**options)
