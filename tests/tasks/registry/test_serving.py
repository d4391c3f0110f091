"""`jepaflow serve`, as curl and Chromium see it, on registered models."""

import csv
import json
import math
import os
import re
import signal
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import jepaflow
from jepaflow.cli.inference import predict
from jepaflow.serving.app import make_app
from jepaflow.serving.following import Follower
from jepaflow.serving.guard import MAX_REQUEST_BYTES
from jepaflow.serving.uploads import MAX_SAMPLES
from jepaflow.tasks.registry.card import Prediction
from jepaflow.tasks.registry.packaging import CONTENTS
from jepaflow.tasks.registry.versions import load_model
from jepaflow.tasks.tracking.client import mlflow_client

pytestmark = pytest.mark.slow

URI = "models:/served@champion"
MARKUP = "<img src=x>"
RENAMED = tuple(f"{MARKUP} {letter}" for letter in "abcdefghij")
TOKEN = "0123456789abcdef"


@pytest.fixture(scope="module")
def files(lab, tmp_path_factory):
    """Of other sizes, colours and formats than the model's."""
    folder = tmp_path_factory.mktemp("uploads")
    names = (f"{MARKUP}.png", "a b.JPG", "c.tif", "é.webp")
    for place, (name, image) in enumerate(zip(names, lab.images[-4:], strict=True)):
        Image.fromarray(image).resize((40 + place, 48)).convert("RGB" if place % 2 else "L").save(folder / name)
    return [folder / name for name in names]


@pytest.fixture(scope="module")
def server(lab, tmp_path_factory):
    """Version 2 has other names for the classes of version 1, and version 3 has no head."""
    lab.train("served", count=200).register()
    first = load_model(URI)
    for heads in ((replace(first.heads[0], classes=RENAMED),), ()):
        predictions = tuple(Prediction(target=head.target, classes=head.classes) for head in heads)
        root = tmp_path_factory.mktemp("version")
        (folder := root / CONTENTS).mkdir(parents=True)
        replace(first, heads=heads, card=first.card.model_copy(update={"predictions": predictions})).write(folder)
        mlflow_client().create_model_version("served", str(root))
    command = [sys.executable, "-P", "-m", "jepaflow", "serve", URI, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield re.fullmatch(r"Serving models:/served/1 at (http://127\.0\.0\.1:\d+)\n", process.stdout.readline())[1]
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


@pytest.fixture
def champion(server):
    def move(version):
        mlflow_client().set_registered_model_alias("served", "champion", str(version))

    yield move
    move(1)


def curl(url, *options, files=()):
    forms = [part for file in files for part in ("-F", f'files=@"{file}"')]
    command = ["curl", "-sS", "--noproxy", "*", "-w", "\n%{http_code}", *options, *forms, url]
    body, _, status = subprocess.run(command, capture_output=True, text=True).stdout.rpartition("\n")
    return SimpleNamespace(status=int(status), **json.loads(body)) if "/health" not in url else json.loads(body)


def predicted(uri, source, tmp_path):
    predict(uri, str(source), out=tmp_path / "predicted.csv")
    with (tmp_path / "predicted.csv").open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def assert_same(served, rows):
    assert len(served) == len(rows) > 0
    for answer, row in zip(served, rows, strict=True):
        flat = answer | {f"p_{name}": share for name, share in answer.get("probabilities", {}).items()}
        flat.pop("probabilities", None)
        assert (flat.pop("name"), flat.pop("label")) == (row.pop("name"), row.pop("label"))
        numbers = {key: math.nan if value is None else value for key, value in flat.items()}
        assert numbers == pytest.approx({key: float(cell or "nan") for key, cell in row.items()}, abs=1e-4, nan_ok=True)


def test_curl_gets_the_answers_of_predict_from_whichever_version_is_champion(server, champion, files, tmp_path):
    for version, classes in ((1, list("0123456789")), (2, list(RENAMED)), (1, list("0123456789"))):
        champion(version)
        answer = curl(f"{server}/predict", files=files)
        assert (answer.status, answer.model) == (200, f"models:/served/{version}")
        assert list(answer.predictions[0]) == ["name", "label", "probabilities", "confidence", "unfamiliar"]
        assert list(answer.predictions[0]["probabilities"]) == classes
        assert_same(answer.predictions, predicted(URI, files[0].parent, tmp_path))


def test_a_champion_that_cannot_predict_leaves_the_last_one_serving(server, champion, files):
    assert curl(f"{server}/health") == {"status": "ok", "model": "models:/served/1"}
    champion(3)
    assert curl(f"{server}/predict", files=files).model == "models:/served/1"
    assert curl(f"{server}/health") == {"status": "stale", "model": "models:/served/1"}
    champion(1)
    assert curl(f"{server}/health")["status"] == "ok"
    with pytest.raises(jepaflow.InputError, match="only embeds"):
        jepaflow.serve("models:/served/3", port=0)


def test_names_are_only_names_and_may_repeat(server, files):
    named = zip(files[:2], ("../../same.png", "same.png"), strict=True)
    forms = [part for file, name in named for part in ("-F", f'files=@"{file}";filename={name}')]
    wanted = [row | {"name": "same.png"} for row in curl(f"{server}/predict", files=files[:2]).predictions]
    assert curl(f"{server}/predict", *forms).predictions == wanted


def test_a_bad_request_is_told_what_is_wrong(server, files, tmp_path):
    url = f"{server}/predict"
    for name, content in (("notes.txt", b"hello"), ("empty.png", b""), ("cut.png", files[0].read_bytes()[:90])):
        (tmp_path / name).write_bytes(content)
        answer = curl(url, files=[files[0], tmp_path / name])
        assert answer.status == 422 and re.fullmatch(rf"{name}: not a readable image \([^/]*\)\.", answer.detail)
    for options in (["-X", "POST"], ["-F", "files=text"], ["-F", f'file=@"{files[1]}"'], ["--json", "{}"]):
        answer = curl(url, *options)
        assert answer.status == 422 and "multipart field `files`" in answer.detail
    assert curl(url, "-F", f'files=@"{files[1]}";filename=..').status == 422

    np.savez_compressed(tmp_path / "many.npz", images=np.zeros((MAX_SAMPLES + 1, 8, 8), np.uint8))
    with (tmp_path / "large.png").open("wb") as large:
        large.truncate(MAX_REQUEST_BYTES + 1)
    for name, options in (("many.npz", []), ("large.png", []), ("large.png", ["-H", "Transfer-Encoding: chunked"])):
        assert curl(url, *options, files=[tmp_path / name]).status == 413
    assert curl(url, files=files).status == 200


@pytest.mark.parametrize(
    ("header", "status"),
    [
        ("Host: localhost:8000", 200),
        ("Host: [::1]:8000", 200),
        ("Host: lab.example", 403),
        ("Host: localhost.lab.example", 403),
        ("Origin: http://lab.example", 403),
    ],
)
def test_without_a_token_only_this_machines_own_pages_are_answered(server, files, header, status):
    assert curl(f"{server}/predict", "-H", header, files=files[:1]).status == status


def test_any_other_address_needs_a_token(server, files, monkeypatch):
    with pytest.raises(jepaflow.InputError, match="needs a token"):
        jepaflow.serve(URI, host="0.0.0.0")
    with pytest.raises(jepaflow.InputError, match="in use"):
        jepaflow.serve(URI, port=int(server.rpartition(":")[2]))
    monkeypatch.setenv("JEPAFLOW_SERVE_TOKEN", "short")
    with pytest.raises(jepaflow.InputError, match="too short"):
        jepaflow.serve(URI)

    client, upload = TestClient(make_app(Follower(URI, None), TOKEN)), {"files": ("a.png", files[0].read_bytes())}
    for given, status in (("", 401), (f"Bearer {TOKEN}x", 401), (TOKEN, 401), (f"Bearer {TOKEN}", 200)):
        assert client.post("/predict", files=upload, headers={"Authorization": given}).status_code == status
    assert client.get("/health").status_code == 200
    assert client.get("/openapi.json").json()["paths"]["/predict"]["post"]["security"]


def test_chromium_shows_the_answers_of_predict(server, champion, files, chromium, tmp_path):
    from selenium.webdriver.support.wait import WebDriverWait

    def texts(selector):
        return [element.text for element in chromium.find_elements("css selector", selector)]

    champion(2)
    (tmp_path / "notes.txt").write_text("hello")
    chromium.get(server)
    chromium.find_element("id", "files").send_keys("\n".join(map(os.fspath, [tmp_path / "notes.txt", *files])))
    WebDriverWait(chromium, 120, 0.1).until(lambda _: texts("#status") == ["Done."])
    rows = predicted(URI, files[0].parent, tmp_path)
    assert list(zip(texts(".name"), texts(".label"), strict=True)) == [(row["name"], row["label"]) for row in rows]
    assert [text.partition(" (")[0] for text in texts(".error")] == ["notes.txt: not a readable image"]
    assert texts("#model") == ["models:/served/2"]

    chromium.find_element("link text", "API").click()
    assert {"POST /predict", "GET /health", "Prediction"} <= set(texts("h2"))
    # The pages' policy blocks, and logs, whatever they would load from elsewhere.
    assert [entry for entry in chromium.get_log("browser") if "422" not in entry["message"]] == []
