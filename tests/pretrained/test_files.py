import json
import sys
import types

import chex
import huggingface_hub
import jax.numpy as jnp
import numpy as np
import pytest
from huggingface_hub import errors
from safetensors.numpy import save_file

from jaxopt_suite import pretrained
from tests.pretrained import folders, hub


def test_shards_in_bfloat16_and_a_config_from_windows_read_the_same(tmp_path):
    weights = folders.write(tmp_path, "llama")
    whole = pretrained.load_language_model(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    places = {name: f"{i % 2}.safetensors" for i, name in enumerate(weights)}
    for shard in set(places.values()):
        part = {
            k: weights[k].astype(jnp.bfloat16) for k in weights if places[k] == shard
        }
        save_file(part, tmp_path / shard)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": places}))
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace(",", ",\r\n\t"), "utf-16")
    found = pretrained.load_language_model(str(tmp_path))
    chex.assert_trees_all_close(found, whole, rtol=2**-8)
    chex.assert_trees_all_equal_dtypes(found, whole)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "bert"}, "config.json.*model_type must be one of"),
        ({"rope_scaling": {"factor": 8}}, "factor needs a rope_type"),
        ({"rope_parameters": {"type": "yarn"}}, "rope_type must be"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "has no low_freq_factor"),
        ({"use_sliding_window": True}, "use_sliding_window must be"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor must be"),
        ({"hidden_size": "8"}, "hidden_size must be a positive integer"),
        ({"vocab_size": 10**12}, r"embed_tokens.weight must be .* shape \(11, 8\)"),
        ({"num_hidden_layers": 3}, "has no weight layers.2"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(changes, cause, tmp_path):
    folders.write(tmp_path, "llama", **changes)
    with pytest.raises(ValueError, match=cause):
        pretrained.load_language_model(tmp_path)


def test_weights_that_the_config_leaves_out_are_reported(tmp_path):
    folders.write(tmp_path, "llama", num_hidden_layers=1)
    with pytest.warns(UserWarning, match="9 weights .* such as layers.1") as caught:
        pretrained.load_language_model(tmp_path)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_cut_or_absent_file_is_named(file, tmp_path):
    folders.write(tmp_path, "gpt2")
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"Cannot read {file} of {tmp_path}"):
        pretrained.load_language_model(tmp_path)
    (tmp_path / file).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {file}"):
        pretrained.load_language_model(tmp_path)
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        pretrained.load_language_model(tmp_path / "absent")


@pytest.mark.parametrize(
    ("status", "kind", "advice"),
    [
        (None, ConnectionError, "Cannot reach the model hub.*pass its path"),
        (503, ConnectionError, "Cannot reach the model hub"),
        (403, FileNotFoundError, "Check the name"),
    ],
)
def test_a_failed_download_says_what_to_do(status, kind, advice, monkeypatch):
    def download(*args, **options):
        cause = OSError()
        cause.response = status and types.SimpleNamespace(status_code=status)
        raise errors.LocalEntryNotFoundError("") from cause

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(kind, match=advice):
        pretrained.load_unet("no/model")


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[pretrained\]"'):
        pretrained.load_tokenizer("no/model")


def test_a_stored_head_is_kept_and_either_matrix_can_serve_for_both(tmp_path):
    weights = folders.write(tmp_path, "llama", tie_word_embeddings=True)
    head, embedding = "lm_head.weight", "model.embed_tokens.weight"

    def loaded(arrays):
        save_file(arrays, tmp_path / "model.safetensors")
        return pretrained.load_language_model(tmp_path)

    np.testing.assert_array_equal(loaded(weights).head, weights[head])
    assert loaded(weights | {head: weights[embedding]}).head is None
    found = loaded({k: x for k, x in weights.items() if k != embedding})
    assert found.head is None
    np.testing.assert_array_equal(found.embedding, weights[head])


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_scaling": {"type": "linear", "factor": 4}},
        {"rope_parameters": {"type": "linear", "factor": 4}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4, "rope_theta": 50}},
    ],
)
def test_each_spelling_of_the_rotary_settings_is_read(spelling, tmp_path):
    folders.write(tmp_path, "llama", **spelling)
    blocks = pretrained.load_language_model(tmp_path).blocks
    assert blocks.rotary_base == 50
    np.testing.assert_allclose(blocks.rotary_scaling(np.array([1, 0.1])), [0.25, 0.025])


def test_one_load_takes_one_commit_and_shards_load_offline(tmp_path, monkeypatch):
    for commit, base in (("a", 10), ("b", 20)):
        (folder := tmp_path / (40 * commit)).mkdir()
        weights = folders.write(folder, "llama", rope_theta=base)
        folders.write_tokenizer(folder)
        (folder / "model.safetensors").unlink()
        weights["model.norm.weight"][:] = base
        save_file(weights, folder / "model-1.safetensors")
        index = {"weight_map": dict.fromkeys(weights, "model-1.safetensors")}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with hub.serving(tmp_path, monkeypatch) as server:
        server.main = 40 * "a"
        pretrained.load_tokenizer("me/model")
        server.main = 40 * "b"  # the publisher pushes
        online = pretrained.load_language_model("me/model")
    assert online.blocks.rotary_base == online.norm.weight[0] == 20
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    chex.assert_trees_all_equal(pretrained.load_language_model("me/model"), online)


def test_the_folder_of_a_pipeline_is_read_up_to_its_weights(tmp_path):
    config = {"attention_head_dim": None, "downsample_padding": 0, "freq_shift": 1}
    config |= {"flip_sin_to_cos": False, "block_out_channels": [2, 2]}
    for file, content in ("unet/", config), ("scheduler/scheduler_", {}):
        (path := tmp_path / f"{file}config.json").parent.mkdir()
        path.write_text(json.dumps(content))
    for folder in (tmp_path, tmp_path / "unet"):
        with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
            pretrained.load_unet(folder)
