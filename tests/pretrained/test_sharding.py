"""A batch that is sharded over four devices, under plain `jit`."""

import chex
import equinox as eqx
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jaxopt_suite import pretrained, rl
from jaxopt_suite.pretrained import _head

pytestmark = pytest.mark.devices
KEY = np.array([0, 1], np.uint32)
TOKENS = np.random.default_rng(0).integers(64, size=(8, 6))
MASK = np.arange(6) >= np.arange(8)[:, None] % 3


def sequence_log_probs(model, tokens):
    logits = jax.numpy.sin(tokens[..., None] * np.arange(2**15, dtype="f4") / 2**15)
    return jax.value_and_grad(lambda x: rl.sequence_log_probs(x, tokens).sum())(logits)


def log_probs(model, tokens):
    return jax.value_and_grad(lambda x: pretrained.log_probs(x, tokens, MASK).sum())(
        model
    )


def log_probs_with_lora(model, tokens):
    factors, frozen = pretrained.split_lora(model)
    return jax.value_and_grad(
        lambda x: pretrained.log_probs(eqx.combine(x, frozen), tokens).sum()
    )(factors)


def generate(model, tokens):
    options = {"max_tokens": 3, "top_p": 0.9, "stop_token": 5, "key": KEY}
    return pretrained.generate(model, tokens, MASK, **options)


def generate_from_the_top(model, tokens):
    return pretrained.generate(model, tokens, max_tokens=2, top_k=5, key=KEY)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("fn", "architecture"),
    [
        (sequence_log_probs, "llama"),
        (log_probs, "gpt2"),
        (log_probs_with_lora, "llama"),
        (generate, "llama"),
        (generate_from_the_top, "gpt2"),
    ],
)
def test_the_result_is_that_of_one_device_and_nothing_is_gathered(
    fn, architecture, kind, monkeypatch
):
    monkeypatch.setattr(_head, "_POSITIONS", 16)
    monkeypatch.setattr(_head, "_LOGITS", 0)
    model = pretrained.random_language_model(architecture, key=KEY)
    model = jax.device_get(pretrained.add_lora(model, 2, key=KEY))
    expected = jax.jit(fn)(model, TOKENS)
    mesh = jax.make_mesh((4,), ("batch",), axis_types=(kind,))
    tokens = jax.device_put(TOKENS, NamedSharding(mesh, PartitionSpec("batch")))
    with jax.set_mesh(mesh):
        compiled = jax.jit(fn).lower(model, tokens).compile()
        found = compiled(model, tokens)
    assert "all-gather" not in compiled.as_text()
    chex.assert_trees_all_close(
        *jax.device_get((found, expected)), rtol=1e-4, atol=1e-4
    )
