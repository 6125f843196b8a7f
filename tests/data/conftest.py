import socket

import pytest

from dpgeo.data.formats.tfds import import_tfds


@pytest.fixture
def offline_tfds(tmp_path, monkeypatch):
  """TFDS's DownloadManager. Any attempt to reach out fails the test."""
  attempts = []

  def refuse(*arguments, **_):
    attempts.append(arguments)
    raise OSError("The network is shut.")

  monkeypatch.setattr(socket, "getaddrinfo", refuse)
  monkeypatch.setattr(socket.socket, "connect", refuse)
  monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
  manager = import_tfds().download.DownloadManager
  monkeypatch.setattr(manager, "_download", refuse)
  yield manager
  assert attempts == []
