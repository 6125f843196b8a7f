"""The benchmarks' records, from the real files and through the real TFDS builders."""

import collections
import functools
import hashlib
import http.server
import json
import re
import threading

import pytest

import dpgeo
from dpgeo.data.benchmarks import BENCHMARKS, arithmetic, dart, e2e, glue
from dpgeo.data.formats.tfds import import_tfds
from tests.data.files import unpacked

E2E_FILE = 'mr,ref\n"name[The Mill], customer rating[5 out of 5]",It is good.\n'


def own_builders():
  """Each of our builders, with the folder that has its files."""
  import_tfds()
  from dpgeo.data.benchmarks import builders as b

  return {b.DpgeoE2e: "e2e", b.DpgeoMathTests: "math", b.DpgeoMawps: "math"}


def pin(monkeypatch, builder, folder):
  """Makes the files in `folder` the published ones."""
  for split, file in builder.FILES.items():
    digest = hashlib.sha256((folder / file.path).read_bytes()).hexdigest()
    monkeypatch.setitem(builder.FILES, split, file._replace(sha256=digest))


def test_e2e(data_dir):
  _, train, validation, _ = e2e.load(data_dir)
  (test,) = e2e.tests(data_dir).values()
  assert (len(train), len(validation), len(test)) == (42_061, 4_672, 4_693)
  assert len({source for source, _ in test.rows}) == 630
  first = "name : Alimentum | area : city centre | familyFriendly : no"
  assert validation.rows[0][0] == first
  assert not any("[" in prompt for prompt, _ in train.rows)


def test_dart(data_dir):
  _, train, validation, _ = dart.load(data_dir)
  (test,) = dart.tests(data_dir).values()
  assert (len(train), len(validation), len(test)) == (62_659, 6_980, 12_551)
  assert (
    "Hawaii Five-O : NOTES : Episode: The Flight of the Jewels | [TABLECONTEXT] : "
    "[TITLE] : Jeff Daniels | [TABLECONTEXT] : TITLE : Hawaii Five-O",
    "Jeff Daniels played in the Hawaii Five-O episode The Flight of the Jewels",
  ) in test.rows


def test_glue8(data_dir):
  _, train, validation, _ = glue.load(data_dir)
  for examples, each in ((train, 1250), (validation, 125)):
    counts = collections.Counter(instruction for instruction, *_ in examples.rows)
    assert list(counts.values()) == [each] * 8
  assert not {row[:2] for row in train.rows} & {row[:2] for row in validation.rows}
  tests = glue.tests(data_dir)
  sizes = [1043, 872, 408, 1500, 40_430, 9815, 9832, 5463, 277]
  assert [len(test) for test in tests.values()] == sizes
  # The share of each development set's commonest label is well known.
  for name, label, count in (
    ("CoLA", "acceptable", 721),
    ("SST-2", "positive", 444),
    ("MRPC", "equivalent", 279),
    ("QQP", "not_duplicate", 25_545),
    ("MNLI matched", "entailment", 3479),
    ("RTE", "entailment", 146),
  ):
    assert sum(row[2] == label for row in tests[name].rows) == count
  assert any('Second: " The foodservice pie' in row[1] for row in tests["MRPC"].rows)


def test_the_math_substitute_is_labelled_and_has_no_test_question(data_dir):
  if (data_dir / "math" / "math_10k.json").exists():
    pytest.skip("Math-10K is there")
  label, train, validation, _ = arithmetic.load(data_dir)
  tests = arithmetic.tests(data_dir)
  assert "substitute" in label
  assert [len(test) for test in tests.values()] == [1319, 254, 238, 1000]

  def letters(question):
    return re.sub("[^a-z0-9]", "", question.lower())

  def questions(*sets):
    return {letters(row[0]) for examples in sets for row in examples.rows}

  assert not questions(train, validation) & questions(*tests.values())
  assert not questions(train) & questions(validation)
  mawps = json.loads(unpacked(data_dir, "math/mawps/trainset.json"))
  raw = [letters(record["original_text"]) for record in mawps]
  assert sum(letters(row[0]) in raw for row in tests["MAWPS"].rows) == 28
  asked = questions(tests["MAWPS"])
  twins = 7473 + sum(q not in asked for q in raw) - len(train) - len(validation)
  assert 0 < twins < 50
  kept = " ".join(row[0] for row in train.rows + validation.rows)
  assert any("has27seashell" in q for q in {*raw} - asked)
  assert "has 27 seashell" not in kept
  assert all(re.search(r"\nThe answer is \S+\.$", row[2]) for row in train.rows)
  assert not any("<<" in row[2] for row in train.rows)


def test_math_10k_is_used_where_it_is(tmp_path):
  (tmp_path / "math").mkdir()
  records = [
    {"instruction": f"{i // 2} + 1?", "input": "", "output": f"Way {i}.", "answer": "1"}
    for i in range(500)
  ]
  (tmp_path / "math" / "math_10k.json").write_text(json.dumps(records))
  label, train, validation, _ = arithmetic.load(tmp_path)
  assert (label, len(train), len(validation)) == ("Math-10K", 100, 400)
  assert not {row[0] for row in train.rows} & {row[0] for row in validation.rows}


def as_published(files, folder):
  """What each URL would give: `files`, laid out as their publishers have them."""
  (archive := folder / "dart-master" / "data").mkdir(parents=True)
  (archive / "v1.1.1").symlink_to(files / "dart")
  for dev in files.glob("glue/*/dev*.tsv"):  # Their labels are withheld.
    unlabelled = b"sentence\nHidden.\n" if "CoLA" in str(dev) else dev.read_bytes()
    dev.with_name(dev.name.replace("dev", "test")).write_bytes(unlabelled)
  train, dev = (
    (files / "glue" / "MRPC" / f"{split}.tsv").read_bytes().splitlines(keepends=True)
    for split in ("train", "dev")
  )
  (folder / "mrpc").write_bytes(b"".join(train + dev[1:]))
  (folder / "ids").write_bytes(b"\n".join(b"\t".join(x.split()[1:3]) for x in dev[1:]))
  return {
    "Yale-LILY/dart": lambda _: folder,
    "mrpc_dev_ids": lambda _: folder / "ids",
    "msr_paraphrase": lambda _: folder / "mrpc",
    "glue/data/": lambda _: files / "glue",
    "grade-school-math": lambda _: files / "math" / "gsm8k" / "train.jsonl",
    "e2e-dataset/master/": lambda name: files / "e2e" / name,
    "LLM-Adapters/main/dataset/": lambda name: files / "math" / name,
  }


def test_files_and_tfds_give_the_same_records(
  excerpts, offline_tfds, tmp_path, monkeypatch
):
  places = as_published(excerpts, tmp_path / "published")

  def download(manager, url):
    if isinstance(url, dict):
      return {name: download(manager, own) for name, own in url.items()}
    (part,) = [part for part in places if part in url]
    return places[part](url.partition(part)[2])

  for method in ("download", "download_and_extract"):
    monkeypatch.setattr(offline_tfds, method, download)
  for builder, folder in own_builders().items():
    pin(monkeypatch, builder, excerpts / folder)
  for benchmark in BENCHMARKS.values():
    assert benchmark.load(None) == benchmark.load(excerpts)
    assert benchmark.tests(None) == benchmark.tests(excerpts)
    assert all(map(len, [*benchmark.load(None)[1:3], *benchmark.tests(None).values()]))


def test_our_builders_expect_the_published_files(data_dir):
  for builder, folder in own_builders().items():
    for path, digest in builder.FILES.values():
      content = unpacked(data_dir, f"{folder}/{path}")
      assert hashlib.sha256(content).hexdigest() == digest


def test_a_download_is_checked_and_made_once(tmp_path, monkeypatch):
  builder, served = next(iter(own_builders())), tmp_path
  handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
  monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
  monkeypatch.setenv("no_proxy", "127.0.0.1")
  with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(builder, "URL", f"http://127.0.0.1:{server.server_port}/")
    try:
      for file in builder.FILES.values():
        (served / file.path).write_text(E2E_FILE)
      with pytest.raises(dpgeo.UsageError, match=r"not the published.*--data_dir"):
        e2e.load(None)
      pin(monkeypatch, builder, served)
      e2e.load(None)
    finally:
      server.shutdown()
  source = "name : The Mill | customer rating : 5 out of 5"
  assert e2e.load(None).train.rows == [(source, "It is good.")]


@pytest.mark.parametrize("name", BENCHMARKS)
def test_a_missing_file_is_named(name, tmp_path):
  with pytest.raises(dpgeo.UsageError, match=r"does not exist.*--data_dir"):
    BENCHMARKS[name].load(tmp_path)


@pytest.mark.parametrize(
  ("name", "content", "message"),
  [
    ("glue/CoLA/train.tsv", "a\t1\t\tFine.\na\t2\t\tOdd.\n", "line 2: .*not a label"),
    ("glue/CoLA/train.tsv", "a\t1\t\tFine.\n", "1 distinct training records"),
    ("dart/dart-v1.1.1-full-train.json", '[{"text": "a"}]', "line 1: .*DART's own"),
    (
      "dart/dart-v1.1.1-full-train.json",
      json.dumps([{"tripleset": [["a", "b", "c"]], "annotations": [{"text": ""}]}] * 2),
      "holds no records",
    ),
    ("e2e/trainset.csv", "mr,text\na,b\n", "no column 'ref'"),
  ],
)
def test_a_wrong_file_gets_one_message(name, content, message, tmp_path):
  (tmp_path / name).parent.mkdir(parents=True)
  (tmp_path / name).write_text(content)
  with pytest.raises(dpgeo.UsageError, match=message):
    {"glue": glue, "dart": dart, "e2e": e2e}[name.split("/")[0]].load(tmp_path)
