import json
import sys
import types

import chex
import huggingface_hub
import jax.numpy as jnp
import pytest
from huggingface_hub import errors
from safetensors.numpy import save_file

from jaxopt_suite import pretrained
from tests.pretrained import folders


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
        ({"rope_scaling": {"factor": 8}}, "rope_scaling must be"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "rope_type must be"),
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

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(kind, match=advice):
        pretrained.load_unet("no/model")


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[pretrained\]"'):
        pretrained.load_tokenizer("no/model")
