"""`hf:ID` gives the publisher's embedding. But for one test, the models are tiny ones that are saved here."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import jepaflow
from jepaflow.cli.evaluate import evaluate
from jepaflow.cli.export import export
from jepaflow.cli.inference import embed, predict
from jepaflow.configs.loading import load_config
from jepaflow.configs.support.errors import InputError
from jepaflow.model import Model
from jepaflow.models.encoders.hub import Provenance, model_file
from jepaflow.models.encoders.hugging_face import HuggingFace, as_tokens, describe
from jepaflow.models.inputs import Resize
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.data.samples import Samples
from jepaflow.tasks.evaluation.pool import Pool
from jepaflow.tasks.registry.initial_weights import resolve_init
from jepaflow.tasks.registry.published import load_published
from jepaflow.tasks.registry.to_safetensors import read_file
from jepaflow.tasks.registry.versions import load_model

transformers = pytest.importorskip("transformers")

LAYERS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
VIT = LAYERS | {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
DECODER = {f"decoder_{key}": value for key, value in LAYERS.items()}
CROPPED = {"size": {"shortest_edge": 37}, "crop_size": {"height": 32, "width": 32}}
SQUARE = {"size": {"height": 32, "width": 32}}
COLOURS = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}


def pooler(network, x):
    return network.base_model(x).pooler_output.flatten(1)


def class_token(network, x):
    return network.base_model(x).last_hidden_state[:, 0]


def unmasked_class_token(network, x):
    network.vit.embeddings.config.mask_ratio = 0.0  # the patches are still shuffled, which the class token ignores
    return class_token(network, x)


def projected(network, x):
    return network.visual_projection(network.vision_model(x).pooler_output)


CLIP = {"vision_config": VIT, "text_config": LAYERS, "projection_dim": 12}
# The saved class and its config, the processor and its settings, the publisher's embedding, and the prefix tokens.
FAMILIES = {
    "dinov2": ("Dinov2Model", VIT, "Bit", CROPPED, pooler, 1),
    "registers": ("Dinov2WithRegistersModel", VIT, "Bit", CROPPED, pooler, 5),
    "vit": ("ViTForImageClassification", VIT, "ViT", SQUARE, class_token, 1),
    "mae": ("ViTMAEForPreTraining", VIT | DECODER, "ViT", SQUARE, unmasked_class_token, 1),
    "beit": ("BeitForImageClassification", VIT | {"use_relative_position_bias": True}, "Beit", SQUARE, pooler, 1),
    "convnext": ("ConvNextModel", STAGES | {"num_stages": 2}, "ConvNext", {"size": 32, "crop_pct": 0.9}, pooler, 0),
    "resnet": ("ResNetForImageClassification", STAGES | {"embedding_size": 8}, "ConvNext", {"size": 32}, pooler, 0),
    "clip": ("CLIPModel", CLIP, "CLIP", CROPPED, projected, 1),
    "clip-vision": ("CLIPVisionModelWithProjection", VIT | {"projection_dim": 12}, "CLIP", CROPPED, projected, 1),
}


def processor_of(kind, settings):
    return getattr(transformers, f"{kind}ImageProcessorPil")(**COLOURS | settings)


def publish(family, folder, **saving):
    name, shape, kind, settings, *_ = FAMILIES[family]
    build = getattr(transformers, name)
    torch.manual_seed(0)
    network = build(build.config_class(**shape)).eval()
    for parameter in network.parameters():  # or a norm that is left out would not show
        parameter.data += 0.1 * torch.randn_like(parameter)
    network.save_pretrained(folder, **saving)
    processor = processor_of(kind, settings)
    processor.save_pretrained(folder)
    (folder / "README.md").write_text("---\nlicense: apache-2.0\n---\n# A model\n")
    return network, processor


def pixel_values(processor, paths):
    return processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt").pixel_values


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.setenv("JEPAFLOW_WORKSPACE", str(tmp_path / "workspace"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    for place, shape in enumerate([(50, 91, 3), (120, 45, 3), (32, 32, 3), (19, 24)]):
        Image.fromarray(rng.integers(256, size=shape, dtype=np.uint8)).save(folder / f"{place}.png")
    return sorted(folder.iterdir())


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_the_embedding_is_the_publishers(family, photos, tmp_path, caplog):
    network, processor = publish(family, tmp_path / "model")
    expected = FAMILIES[family][-2](network, pixel_values(processor, photos))
    np.testing.assert_allclose(jepaflow.load("hf:./model").embed(photos), expected, atol=2e-5)
    assert "image processor" not in caplog.text


@pytest.mark.parametrize("family", FAMILIES)
def test_at_another_size_it_knows_its_outputs_and_trains_just_what_they_depend_on(family, tmp_path):
    publish(family, tmp_path / "model")
    stored = load_published("hf:./model", 48)
    built, x = stored.embedder(None).encoder, torch.randn(2, 3, 48, 48)
    encoder = HuggingFace(stored.card.config.model, stored.card.spec, built.state_dict()).eval()
    output = encoder.run(x, hidden_states=True)
    assert encoder.prefix_tokens == FAMILIES[family][-1]
    assert encoder.hidden_widths == tuple(as_tokens(state).shape[2] for state in output.hidden_states)
    assert (encoder.pooled(output).shape, built(x).shape) == ((2, encoder.features), (2, encoder.tokens, encoder.width))
    assert torch.equal(as_tokens(output.last_hidden_state), built(x))
    encoder.pooled(output).sum().backward()
    assert all(each.requires_grad == (each.grad is not None) for each in encoder.parameters())


def test_masked_autoencoders_patches_are_all_there_and_in_order(tmp_path):
    network, _ = publish("mae", tmp_path / "model")
    x, embeddings = torch.randn(2, 3, 32, 32), network.vit.embeddings
    first = load_model("hf:./model").embedder(None).encoder.run(x, hidden_states=True).hidden_states[0]
    torch.testing.assert_close(first[:, 1:], embeddings.patch_embeddings(x) + embeddings.position_embeddings[:, 1:])


@pytest.mark.parametrize(
    ("kind", "settings", "size", "in_proportion"),
    [
        ("Bit", {"size": {"shortest_edge": 256}}, 112, {"size": {"shortest_edge": 128}, "crop_size": 112}),
        ("DeiT", {"size": 41, "crop_size": 32, "resample": 1}, "auto", {}),
        ("Bit", {"size": 27, "crop_size": 32, "do_normalize": False, "rescale_factor": 1 / 127.5}, "auto", {}),
        ("ConvNext", {"size": 384}, "auto", {}),
    ],
)
def test_the_cache_holds_what_the_image_processor_makes(photos, tmp_path, kind, settings, size, in_proportion):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    processor_of(kind, settings).save_pretrained(tmp_path)
    _, spec = describe(str(tmp_path), size)
    config = load_config("images", {"data.source": photos[0], "data.holdout": 1e-9})
    prepare_data(config, tmp_path / "cache", spec=spec.model_copy(update={"resize": None}))  # must not be reused
    (site,) = prepare_data(config, tmp_path / "cache", spec=spec).sites
    cached = next(Pool.of([Samples(site.train)], 1).inputs()).numpy()
    expected = pixel_values(processor_of(kind, settings | in_proportion), photos[:1])
    np.testing.assert_allclose(((cached[0].T - spec.mean) / spec.std).T, expected[0], atol=1e-5)


def test_timms_crop_is_rounded_as_torchvision_rounds_it(tmp_path):
    settings = {"input_size": [3, 224, 224], "crop_pct": 0.95, "interpolation": "bicubic", "mean": [0] * 3}
    described = {"architecture": "resnet18", "pretrained_cfg": settings | {"std": [1] * 3}}
    (tmp_path / "config.json").write_text(json.dumps(described))
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(100, 150), dtype=np.uint8))
    expected = image.resize((352, 235), Image.BICUBIC).crop((64, 6, 288, 230))
    assert describe(str(tmp_path), "auto")[1].resize.apply(image, 224, 224).tobytes() == expected.tobytes()


def test_a_processor_that_does_more_is_warned_of(tmp_path, caplog):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    processor_of("ViT", {"size": {"height": 32, "width": 48}}).save_pretrained(tmp_path)
    describe(str(tmp_path), "auto")
    assert "may differ from the publisher's" in caplog.text


def test_a_processor_that_transformers_lacks_is_read_from_its_file_with_a_warning(tmp_path, caplog):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    stated = COLOURS | CROPPED | {"do_center_crop": True, "resample": 3, "image_processor_type": "TheirOwn"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stated))
    assert describe(str(tmp_path), "auto")[1].resize == Resize(
        keep_aspect=True, crop_pct=32 / 37, interpolation="bicubic"
    )
    assert "may differ from the publisher's" in caplog.text


def test_a_run_starts_with_its_pooling_and_preprocessing(tmp_path):
    publish("convnext", tmp_path / "model")
    init, stored = resolve_init(load_config("images", {"model.init": "hf:./model"})), load_model("hf:./model")
    assert (init.spec, init.config.model) == (stored.card.spec, stored.card.config.model)
    assert init.spec.resize.keep_aspect


def test_a_model_with_mean_pooling_keeps_the_mean_of_all_its_tokens(tmp_path):
    network, _ = publish("registers", tmp_path / "model")
    stored, x = load_model("hf:./model"), torch.rand(2, 3, 32, 32)
    earlier = build_objective(load_config(stored.card.config, {"model.pooling": "mean"}), stored.card.spec).eval()
    earlier.load_state_dict(stored.objective.weights())
    expected = network(earlier.embedder().normalise(x)).last_hidden_state.mean(1)
    torch.testing.assert_close(earlier.embedder()(x)[0], expected)
    with pytest.raises(InputError, match=r"published needs model\.init"):
        build_objective(load_config(stored.card.config, {"model.encoder": "convnet"}), stored.card.spec)


def test_it_has_one_hash_a_provenance_and_no_head(photos, tmp_path):
    publish("vit", tmp_path / "model", max_shard_size="10KB")
    stored = load_model("hf:./model")
    assert embed("hf:./model", str(photos[0]), out=tmp_path / "e.npz").data["weights_hash"] == stored.card.weights_hash
    assert stored.card.published == Provenance(id="model", licence="apache-2.0")
    with pytest.raises(InputError, match=r"hf:.*model only embeds.*no head"):
        jepaflow.load("hf:./model").predict(photos)
    with pytest.raises(InputError, match=r"hf:not/downloaded only embeds.*no head"):
        predict("hf:not/downloaded", str(photos[0]), out=tmp_path / "p.csv")


def test_its_export_keeps_the_preprocessing_and_the_provenance(photos, tmp_path):
    publish("clip", tmp_path / "model")
    export("hf:./model", out=(path := tmp_path / "clip.safetensors"))
    assert np.array_equal(jepaflow.load(path).embed(photos), jepaflow.load("hf:./model").embed(photos))
    assert load_model(str(path)).card.published.licence == "apache-2.0"
    assert str(tmp_path).encode() not in path.read_bytes()


def test_a_file_that_is_no_export_or_names_code_is_refused(tmp_path):
    def refused(reason):
        with pytest.raises(InputError, match=rf"m\.safetensors: .*{reason}"):
            load_model("m.safetensors")

    refused("no such file")
    publish("resnet", tmp_path / "model")
    export("hf:./model", out=(path := tmp_path / "m.safetensors"))
    tensors, metadata = read_file(path)
    tensors = {name: each.clone() for name, each in tensors.items()}
    save_file(tensors, path)
    refused("does not describe its network")
    save_file(dict(list(tensors.items())[1:]), path, {"jepaflow": metadata.model_dump_json()})
    refused("do not fit")
    save_file(tensors, path, {"jepaflow": metadata.model_dump_json().replace('"hf"', '"mine:Encoder"')})
    refused("needs the code of mine:Encoder")


def test_missing_weights_and_a_missing_extra_are_named(tmp_path, monkeypatch):
    publish("dinov2", tmp_path / "model")
    weights = load_file(path := tmp_path / "model" / "model.safetensors")
    save_file({name: each for name, each in weights.items() if name != "layernorm.bias"}, path)
    with pytest.raises(InputError, match=r"its weights lack layernorm\.bias"):
        load_model("hf:./model")
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r'pip install "\.\[hf\]"'):
        load_model("hf:facebook/dinov2-small")


@pytest.mark.slow
def test_it_is_evaluated_as_a_registered_model_is(lab, tmp_path):
    publish("dinov2", tmp_path / "model")
    result = evaluate("hf:./model", data=[lab.config("hub", count=300).data.source]).data
    assert result["weights_hash"] == load_model("hf:./model").card.weights_hash
    assert result["probes"]


@pytest.mark.slow
def test_it_exports_to_onnx(tmp_path):
    pytest.importorskip("onnxruntime")
    publish("mae", tmp_path / "model")
    assert export("hf:./model", out=tmp_path / "model.onnx").data["difference"] < 1e-4


COMMIT = "c0ffee" * 6 + "0000"
OFFLINE = """
import json, sys
from jepaflow import InputError
from jepaflow.tasks.registry.versions import load_model
for name in sys.stdin:
    try:
        print(json.dumps(load_model(name.strip()).card.model_dump()["published"]), flush=True)
    except InputError as error:
        print(json.dumps(str(error)), flush=True)
"""


@pytest.mark.slow
def test_a_downloaded_model_needs_no_hub_and_another_gets_one_message(tmp_path):
    class Hub(http.server.SimpleHTTPRequestHandler):
        def end_headers(self):
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(self.path.encode()).hexdigest())
            super().end_headers()

    def answer(name):
        print(name, file=user.stdin, flush=True)
        return json.loads(user.stdout.readline())

    publish("dinov2", tmp_path / "lab/tiny/resolve" / COMMIT, max_shard_size="10KB")
    (tmp_path / "lab/tiny/resolve/main").symlink_to(COMMIT)
    hub = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    threading.Thread(target=hub.serve_forever, daemon=True).start()
    # The hub's client reads its address when it is imported.
    env = {key: value for key, value in os.environ.items() if not key.startswith("HF_") and "proxy" not in key.lower()}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "home")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": (log := tmp_path / "log").open("w")}
    with pipes["stderr"], subprocess.Popen([sys.executable, "-c", OFFLINE], env=env, text=True, **pipes) as user:
        provenance = {"id": "lab/tiny", "revision": COMMIT, "licence": "apache-2.0"}
        assert answer("hf:lab/tiny") == provenance
        assert "Check the name" in answer("hf:lab/other")
        hub.shutdown()
        hub.server_close()
        assert answer("hf:lab/tiny") == provenance
        assert "cannot be reached" in answer("hf:lab/other")
    assert "Retrying" not in log.read_text()


@pytest.mark.slow
@torch.no_grad()
def test_dinov2_embeds_real_photos_as_its_publisher_does(shared_data, tmp_path):
    candidates = sorted((shared_data / "office-caltech" / "caltech").glob("*/*"))
    oblong = [path for path in candidates if max(size := Image.open(path).size) > 1.2 * min(size)]
    paths = oblong[:: len(oblong) // 10][:10]
    stored = load_model("hf:facebook/dinov2-small")
    ours = torch.from_numpy(Model(stored).embed(paths))
    folder = model_file("facebook/dinov2-small", "config.json").parent
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    theirs = transformers.AutoModel.from_pretrained(folder)(pixel_values(processor, paths)).pooler_output
    cosine = torch.cosine_similarity(ours.double(), theirs.double()).min()
    print(f"The lowest cosine is {cosine:.9f}")
    assert cosine > 0.999
    assert (stored.card.published.licence, stored.card.published.revision) == ("apache-2.0", folder.name)
