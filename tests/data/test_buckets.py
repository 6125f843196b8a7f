import jax.numpy as jnp
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dpgeo.data.buckets import first_fit, ladder
from dpgeo.data.tokens import Corpus, Tokens


def test_the_ladders_of_usual_lengths():
  assert ladder(46) == ((46, 46),)
  assert ladder(100, 0.5) == ((50, 25), (75, 38), (100, 100))
  assert [bucket.length for bucket in ladder(512)] == [64, 128, 256, 512]
  assert ladder(512, 1, 2) == ((256, 256), (512, 512))
  assert [b.length for b in ladder(100, 1, 8)] == [40, 48, 58, 69, 83, 100]
  assert ladder(100, 0.5, 8)[-3:] == ((83, 42), (100, 50), (100, 100))
  assert [b.length for b in ladder(512, 1, 8)] == [40, 58, 83, 119, 172, 247, 356, 512]


@given(st.integers(2, 5000), st.floats(0.01, 1), st.integers(1, 12), st.data())
def test_a_record_gets_the_smallest_bucket_with_room(max_length, share, most, data):
  length = data.draw(st.integers(0, max_length))
  targets = data.draw(st.integers(0, length))
  buckets = ladder(max_length, share, most)
  room = [b.length >= length and b.targets >= targets for b in buckets]
  assert len(buckets) <= most
  for array in (np.array, jnp.array):
    assert first_fit(buckets, array(length), array(targets)) == room.index(True)


def test_a_corpus_counts_each_record_s_targets():
  flags = np.array([0, 1, 1, 0, 1, 0, 1, 1], bool)
  corpus = Corpus(Tokens(np.zeros(8, int), flags), np.array([0, 3, 3, 8, 8]), 9, 0)
  assert corpus.targets.tolist() == [0, 2, 0, 3, 0]
