"""People, and the held-out split."""

import pytest

import dpgeo
from dpgeo.checks import Notice
from dpgeo.data import units
from dpgeo.data.examples import read_examples
from tests.data.files import write_lines


@pytest.fixture
def read(tmp_path):
  def read(people, person="Who"):
    records = [{"who": who, "text": f"note {i}"} for i, who in enumerate(people)]
    return read_examples(write_lines(tmp_path / "a.jsonl", records), person=person)

  return read


def test_a_person_s_first_records_are_one_unit_and_the_rest_are_counted(read):
  with pytest.warns(Notice, match="1 people have more than .*=2.* 2 later records"):
    table = units.members(read([7, "b", " 7", 7.0, "7", "c", "b"]), 2)
  assert table.tolist() == [[1, 3], [2, 7], [6, 0]]


@pytest.mark.parametrize("spellings", [("007", "7"), ("AB", "ab"), ("7.0", "7")])
def test_identifiers_stay_text_but_near_twins_get_a_warning(read, spellings):
  with pytest.warns(Notice, match="at 1 and 2 .* count as two"):
    assert len(units.members(read(spellings), 2)) == 2


@pytest.mark.parametrize("nobody", ["", " ", None, float("nan")])
def test_a_record_of_nobody_is_refused(read, nobody):
  with pytest.raises(dpgeo.UsageError, match="line 2: 'who' is empty"):
    read(["a", nobody])


@pytest.mark.parametrize("person", ["", "who"])
def test_removing_one_unit_moves_no_other_across_the_split(read, person):
  examples = read([i % 500 for i in range(1000)], person)
  train, held_out = units.hold_out(examples, 0.2, seed=0)
  assert sorted([*train.lines, *held_out.lines]) == examples.lines
  assert 140 < len(held_out) < 260
  assert not {*train.people} & {*held_out.people}
  fewer = examples.select([i for i in range(1000) if i % 500])
  assert units.hold_out(fewer, 0.2, 0)[0].lines == [
    line for line in train.lines if line not in (1, 501)
  ]
  assert units.hold_out(examples, 0.2, seed=1)[1].lines != held_out.lines
