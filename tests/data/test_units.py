"""People, and the held-out split."""

import numpy as np
import pytest

import dpgeo
from dpgeo.checks import Notice
from dpgeo.data import units
from dpgeo.data.examples import read_examples
from dpgeo.data.tasks import DataSettings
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


@pytest.mark.parametrize(
  "spellings", [("007", "7"), ("AB", "ab"), ("7.0", "7"), ("P1", "P1\u200b")]
)
def test_identifiers_stay_text_but_near_twins_get_a_warning(read, spellings):
  assert len(units.members(read(spellings), 2)) == 2
  with pytest.warns(Notice, match="at 1 and 2 .* count as two"):
    units.check_identifiers(read(spellings))


def test_placeholders_and_people_in_both_files_get_a_warning(tmp_path):
  records = [{"who": who, "text": "a"} for who in ("a", "NULL", "b")]
  train = write_lines(tmp_path / "a.jsonl", records)
  held_out = write_lines(tmp_path / "b.jsonl", [records[0], {"text": "b"}])
  with pytest.warns(Notice) as caught:
    DataSettings(train=train, eval=held_out, person="who").load(0, None)
  assert "row 2 looks like a missing value" in str(caught[0].message)
  assert "1 people are in both" in str(caught[1].message)


def test_a_blank_name_of_the_person_column_is_not_taken_for_none(read):
  with pytest.raises(dpgeo.UsageError, match="no column"):
    read(["a"], person=" ")


@pytest.mark.parametrize("nobody", ["", " ", None, float("nan")])
def test_a_record_of_nobody_is_refused(read, nobody):
  with pytest.raises(dpgeo.UsageError, match="line 2: 'who' is empty"):
    read(["a", nobody])


@pytest.mark.parametrize("person", ["", "who"])
def test_the_split_takes_whole_units_uniformly_and_a_fixed_number(read, person):
  examples, times = read([i % 50 for i in range(100)], person), np.zeros(101)
  for secret in range(500):
    train, held_out = units.hold_out(examples, 0.2, secret)
    assert (len(train), len(held_out)) == (80, 20)
    assert sorted([*train.lines, *held_out.lines]) == examples.lines
    assert not {*train.people} & {*held_out.people}
    times[held_out.lines] += 1
  assert np.abs(times[1:] - 100).max() < 40
