import json

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxopt_suite import editing, pretrained
from jaxopt_suite.pretrained import _saving
from tests.pretrained import folders

KEY = np.array([0, 1], np.uint32)


def source(tmp_path, kind="llama", **changes):
    (like := tmp_path / "source").mkdir(parents=True)
    folders.write(like, kind, **changes)
    folders.write_tokenizer(like)
    return like, pretrained.load_language_model(like)


def contents(folder):
    return {x.relative_to(folder): x.read_bytes() for x in folder.rglob("*.*")}


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_saved_model_has_the_publishers_arrays_and_its_own_dtype(kind, tmp_path):
    like, model = source(tmp_path, kind, torch_dtype="float16")
    pretrained.save_language_model(model, out := tmp_path / "a" / "b", like=like)
    chex.assert_trees_all_equal(
        *(load_file(x / "model.safetensors") for x in (out, like))
    )
    assert contents(out).keys() == contents(like).keys()
    half = pretrained.load_language_model(like, dtype=jnp.bfloat16)
    pretrained.save_language_model(half, out, like=like, overwrite=True)
    assert json.loads((out / "config.json").read_text())["torch_dtype"] == "bfloat16"
    chex.assert_trees_all_equal(
        pretrained.load_language_model(out, dtype="bfloat16"), half
    )


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"kind": "gpt2"}, "it is no gpt2"),
        ({"num_hidden_layers": 1}, "also has the weight layers.1"),
        ({"intermediate_size": 7}, "gate_proj.weight must be floats of shape"),
        ({"rope_theta": 7}, "other settings"),
    ],
)
def test_the_config_of_another_model_is_refused(other, cause, tmp_path):
    _, model = source(tmp_path)
    folders.write(tmp_path, **{"kind": "llama"} | other)
    with pytest.raises(ValueError, match=f"model must be like .*{cause}"):
        pretrained.save_language_model(model, tmp_path / "out", like=tmp_path)


def test_a_refused_or_interrupted_save_changes_nothing(tmp_path, monkeypatch):
    like, model = source(tmp_path)

    def save(name, **options):
        pretrained.save_language_model(model, tmp_path / name, like=like, **options)

    def interrupt(*args):
        raise KeyboardInterrupt

    save("old")
    (tmp_path / "used").mkdir()
    monkeypatch.chdir(tmp_path / "used")
    save("used")
    assert pretrained.load_language_model(".").num_layers == 2
    (tmp_path / "used" / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(like)
    before = contents(tmp_path), set(tmp_path.iterdir())
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save("old")
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        save("used", overwrite=True)
    with pytest.raises(ValueError, match="must not be the source"):
        save("link", overwrite=True)
    monkeypatch.setattr(_saving, "write_settings", interrupt)
    for name in ("new", "old"):
        with pytest.raises(KeyboardInterrupt):
            save(name, overwrite=True)
    assert (contents(tmp_path), set(tmp_path.iterdir())) == before


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_lora_factors_come_back_as_they_were_or_are_refused(kind, tmp_path):
    _, model = source(tmp_path, kind)
    tuned = pretrained.add_lora(model, 2, alpha=3, layers=[1], key=KEY)
    tuned = pretrained.add_lora(tuned, 1, targets=["down"], layers=[1], key=KEY)
    rng = np.random.default_rng(0)

    def trained(path, x):
        noise = (
            rng.normal(size=x.shape) * [[[0]], [[1]]]
            if path[-1].name == "lora_b"
            else x
        )
        return np.float32(noise)

    tuned = jax.tree.map_with_path(trained, tuned)
    pretrained.save_lora(tuned, out := tmp_path / "lora")
    chex.assert_trees_all_equal(pretrained.load_lora(model, out), tuned)

    file = out / "adapter_model.safetensors"
    save_file(load_file(file) | {"lm_head.lora_A.weight": np.ones((2, 8))}, file)
    with pytest.raises(ValueError, match=r"blocks alone, got lm_head\.lora_A"):
        pretrained.load_lora(model, out)
    (out / "adapter_config.json").write_text('{"use_dora": true}')
    with pytest.raises(ValueError, match="use_dora must be off"):
        pretrained.load_lora(model, out)


def test_overwrite_spares_files_that_only_have_the_names_of_ours(tmp_path):
    like, model = source(tmp_path)
    foreign, _ = source(tmp_path / "other")
    pretrained.save_language_model(model, ours := tmp_path / "ours", like=like)
    (ours / "chat_template.jinja").write_text("mine")
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_model.safetensors").write_text("mine")
    before = contents(tmp_path)
    for folder in (foreign, ours):
        with pytest.raises(FileExistsError, match="not of an earlier save"):
            pretrained.save_language_model(model, folder, like=like, overwrite=True)
    tuned = pretrained.add_lora(model, 2, key=KEY)
    with pytest.raises(FileExistsError, match="not of an earlier save"):
        pretrained.save_lora(tuned, adapter, overwrite=True)
    assert contents(tmp_path) == before


def test_an_adapter_of_peft_keeps_its_factors_and_its_scales(tmp_path):
    _, model = source(tmp_path, "gpt2")
    rng, name = np.random.default_rng(0), "adapter_model.safetensors"
    stem = "base_model.model.transformer.h"
    arrays = {
        f"{stem}.{i}.attn.c_attn.lora_{side}.weight": np.float32(rng.normal(size=shape))
        for i in (0, 1)
        for side, shape in (("A", (2, 8)), ("B", (24, 2)))
    }
    save_file(arrays, tmp_path / name)
    config = {"r": 2, "lora_alpha": 4, "alpha_pattern": {"h.1.attn.c_attn": 1}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    tuned = pretrained.load_lora(model, tmp_path)
    assert sum(x.size for x in jax.tree.leaves(pretrained.split_lora(tuned)[0])) == 128
    a, b = list(arrays.values())[2:]
    change = pretrained.merge_lora(tuned).blocks.key.weight - model.blocks.key.weight
    np.testing.assert_allclose(change[1], 0.5 * (b[8:16] @ a).T, atol=1e-5)
    pretrained.save_lora(tuned, out := tmp_path / "out")
    chex.assert_trees_all_equal(load_file(out / name), arrays)
    chex.assert_trees_all_equal(pretrained.load_lora(model, out), tuned)


def test_ties_trims_the_attention_of_gpt2_as_the_one_tensor_that_is_stored(tmp_path):
    _, model = source(tmp_path, "gpt2")
    empty = jax.tree.map(lambda _: None, model)  # fewer leaves to compile
    maps = lambda x: [getattr(x.blocks, k).weight for k in ("query", "key", "value")]  # noqa: E731
    base, tuned = (
        eqx.tree_at(maps, empty, list(x), is_leaf=lambda x: x is None)
        for x in np.float32([[0, 0, 0], [1, 2, 3]]).reshape(2, 3, 1, 1, 1)
    )
    merged = editing.ties_merge(base, [tuned], density=1 / 3)
    assert np.ravel(maps(merged)).tolist() == [0, 0, 3]
