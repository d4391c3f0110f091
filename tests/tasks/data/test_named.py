import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from jepaflow.configs.support.errors import InputError
from jepaflow.tasks.data.files.named import download

CONTENT = b"the images"
CHECKSUMS = {"images.gz": hashlib.md5(CONTENT).hexdigest()}


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def test_a_download_is_kept_only_with_the_published_checksum_and_fetched_once(server, tmp_path):
    served, folder = tmp_path / "images.gz", tmp_path / "downloads"
    with pytest.raises(InputError, match="download failed"):
        download(server, CHECKSUMS, folder)
    served.write_bytes(CONTENT[:-1])
    with pytest.raises(InputError, match="not the published"):
        download(server, CHECKSUMS, folder)
    assert not (folder / "images.gz").exists()
    served.write_bytes(CONTENT)
    download(server, CHECKSUMS, folder)
    served.unlink()
    download(server, CHECKSUMS, folder)
    assert (folder / "images.gz").read_bytes() == CONTENT


def test_digits_have_their_labels(prepare, labels):
    data = prepare("digits", image_size=16)
    assert data.spec.shape == (1, 16, 16)
    assert [labels(data)[f"digits[{row}]"] for row in range(10)] == list("0123456789")


@pytest.mark.slow
def test_fashion_mnist_is_the_training_images_only(prepare, fashion_mnist):
    data = prepare("fashion-mnist")
    assert data.sites[0].labelled.count == 60_000
    assert data.sites[0].holdout.count == pytest.approx(6_000, abs=250)
    assert data.spec.mean[0] == pytest.approx(0.286, abs=0.002)
