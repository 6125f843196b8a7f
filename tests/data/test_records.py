import bz2
import gzip
import lzma

import pytest

import dpgeo
from dpgeo.data import read_records

RECORDS = [{"id": "007", "note": 'Café, "NA"\n=1+1'}, {"id": "1.50", "note": ""}]
CSV = 'id,note\n007,"Café, ""NA""\n=1+1"\n1.50,\n'
JSONL = '{"id": "007", "note": "Café, \\"NA\\"\\n=1+1"}\n\n{"id": "1.50", "note": ""}'


@pytest.mark.parametrize(
  ("name", "content"),
  [
    ("a.csv", CSV.encode()),
    ("A.CSV", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
    ("a.csv", CSV.encode("utf-16")),
    ("a.csv", f"\n{CSV},\n\n".replace("id,note", " id , note,").encode()),
    ("a.csv", 'sep=;\nid;note\n007;"Café, ""NA""\n=1+1"\nid;note\n1.50;'.encode()),
    ("a.tsv", 'id\tnote\n007\t"Café, ""NA""\n=1+1"\n1.50\t\n'.encode()),
    ("a.csv.gz", gzip.compress(CSV.encode())),
    ("a.csv.bz2", bz2.compress(CSV.encode())),
    ("a.jsonl.xz", lzma.compress(JSONL.encode())),
  ],
  ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_spelling_of_a_file_gives_the_same_text(tmp_path, name, content):
  (tmp_path / name).write_bytes(content)
  assert read_records(tmp_path / name) == RECORDS


def test_a_long_value_is_read_whole(tmp_path):
  (tmp_path / "a.csv").write_text("note\n" + "x" * 200_000)
  assert read_records(tmp_path / "a.csv") == [{"note": "x" * 200_000}]


@pytest.mark.parametrize(
  ("name", "content", "message"),
  [
    ("a.csv", b"a,b\n1,2\nSECRET,2,3\n", "line 3: 3 values under 2"),
    ("a.csv", b"a,b\nSECRET\n", "line 2: 1 values under 2"),
    ("a.csv", b'a,b\n1,"SECRET\n3,4\n', "line 2: a quotation mark"),
    ("a.tsv", b'a\tb\n1\t"SECRET\n2\t5 feet 2"\n', "line 2: a quotation mark"),
    ("a.csv", b"a,a\nSECRET,2\n", "same name"),
    ("a.csv", "a\n1\nSECRET é".encode("cp1252"), "line 3: this is not UTF-8"),
    ("a.csv", b"a,b\n", "no records"),
    ("a.csv", b"", "no records"),
    ("a.csv.gz", b"SECRET", "damaged"),
    ("a.jsonl", b'{"a": 1}\n["SECRET"]', "line 2: this is not a JSON object"),
    ("a.xlsx", b"SECRET", "no known format"),
  ],
)
def test_a_bad_file_gets_its_line_and_never_its_contents(
  tmp_path, name, content, message
):
  (tmp_path / name).write_bytes(content)
  with pytest.raises(dpgeo.UsageError, match=message) as caught:
    read_records(tmp_path / name)
  assert "SECRET" not in str(caught.value)
