"""Starting from a weights file, and from Hugging Face models that are built here."""

import json

import pytest
import torch
from safetensors.torch import save_file

from jepaflow.configs.support.errors import InputError
from jepaflow.configs.support.workspace import Workspace
from jepaflow.models.objectives.registry import build_objective
from jepaflow.tasks.data.prepare import prepare_data
from jepaflow.tasks.registry.initial_weights import initial_weights, resolve_init
from jepaflow.tasks.registry.versions import load_model

VIT = {"model.encoder": "vit", "model.heads": 2, "model.depth": 1, "model.pred_depth": 1, "model.pred_width": 16}


def started(config):
    init = resolve_init(config)
    data = prepare_data(init.config, Workspace.current().cache, spec=init.spec)
    objective = build_objective(init.config, data.spec)
    objective.load_state_dict(initial_weights(init, data).weights)
    return objective.eval(), data.spec


@pytest.fixture
def encoder_weights(lab):
    config = lab.config("file", VIT | {"seed": 5}, count=100)
    weights = build_objective(config, prepare_data(config, Workspace.current().cache).spec).weights()
    return {name.removeprefix("backbone.encoder."): each for name, each in weights.items() if "backbone" in name}


@pytest.mark.parametrize("prefix", ["", "module.trunk."])
def test_an_encoders_weights_reach_the_online_and_the_target_encoder(lab, encoder_weights, tmp_path, prefix):
    save_file({prefix + name: each for name, each in encoder_weights.items()}, path := tmp_path / "w.safetensors")
    objective, _ = started(lab.config("file", VIT | {"model.objective": "ijepa", "model.init": path}, count=100))
    for encoder in (objective.context, objective.target.encoder):
        torch.testing.assert_close(dict(encoder.state_dict()), encoder_weights)


def test_a_file_that_cannot_be_a_start_is_named(lab, encoder_weights, tmp_path):
    def refused(reason, **changes):
        with pytest.raises(InputError, match=rf"w\.safetensors.*{reason}"):
            started(lab.config("file", VIT | {"model.init": path} | changes, count=100))

    path = tmp_path / "w.safetensors"
    refused("does not exist")
    torch.save(encoder_weights, path)
    refused("Pickles are never read")
    save_file(encoder_weights, path)
    refused(r"is \[32.*where \[64", **{"model.width": 64})
    refused("it has no", **{"model.depth": 2})
    save_file(encoder_weights, path, {"jepaflow": "{}"})
    refused("metadata is damaged")
    save_file({name: each / 0 for name, each in encoder_weights.items()}, path)
    refused("NaN or Inf")


def saved(network, folder):
    network.save_pretrained(folder)
    processor = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4], "size": {"height": 32, "width": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return f"hf:{folder}"


@pytest.mark.slow
def test_a_hugging_face_classifier_gives_its_backbone_and_preprocessing(lab, tmp_path):
    transformers = pytest.importorskip("transformers")
    shape = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic")
    network = transformers.ResNetForImageClassification(shape).eval()
    objective, spec = started(
        lab.config("hub", {"model.init": saved(network, tmp_path), "data.image_size": "auto"}, 100)
    )
    x = torch.rand(2, 3, 32, 32)
    normalised = (x - torch.tensor([0.5, 0.4, 0.3])[:, None, None]) / torch.tensor([0.2, 0.3, 0.4])[:, None, None]
    assert spec.shape == (3, 32, 32)
    torch.testing.assert_close(objective.embedder()(x)[0], network.resnet(normalised).pooler_output.flatten(1))


@pytest.mark.slow
def test_a_hugging_face_transformer_trains_at_another_size_and_is_registered_without_its_source(lab, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    network = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, patch_size=8, **sizes))
    trained = lab.train("hub", {"model.init": saved(network, tmp_path), "train.steps": 3}, count=400)
    (tmp_path / "model.safetensors").unlink()
    encoder = load_model(trained.register().model_uri).embedder(None).encoder
    assert (encoder.tokens, trained.run.data.spec.shape) == (5, (3, 16, 16))
    assert not any(each.requires_grad for each in encoder.network.pooler.parameters())
    moved = (encoder.network.embeddings.cls_token - network.vit.embeddings.cls_token).abs().max()
    assert 0 < moved <= 3 * trained.run.config.train.lr * 1.1


def test_a_folder_that_is_no_image_model_is_bad_input(lab, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    with pytest.raises(InputError, match=r"cannot be read as an image model .*preprocessor_config\.json"):
        resolve_init(lab.config("hub", {"model.init": f"hf:{tmp_path}"}))
