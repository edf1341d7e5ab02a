"""The U-Net of DDPM, with channels last."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxopt_suite._core import checks
from jaxopt_suite.optimizers import Layout
from jaxopt_suite.pretrained._blocks import Linear
from jaxopt_suite.pretrained._files import Files, Name, Settings

_WEIGHTS = "diffusion_pytorch_model.safetensors"
# The noise schedule, as seen from a pipeline, from a flat folder, and from "unet".
_SCHEDULES = [f"{x}scheduler_config.json" for x in ("scheduler/", "", "../scheduler/")]


class _Conv(eqx.Module):
    """A 3 x 3 convolution. With a stride of 2 it pads the right and bottom alone."""

    weight: Array
    bias: Array
    stride: int = eqx.field(static=True)

    def __call__(self, x: Array) -> Array:
        strides, layout = (self.stride, self.stride), ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(
            x[None], self.weight, strides, "SAME", dimension_numbers=layout
        )
        return y[0] + self.bias


class _GroupNorm(eqx.Module):
    weight: Array
    bias: Array
    groups: int = eqx.field(static=True)
    eps: float = eqx.field(static=True)

    def __call__(self, x: Array) -> Array:
        def group_mean(y: Array) -> Array:
            means = y.mean((0, 1)).reshape(self.groups, -1).mean(1)
            return means.repeat(len(self.bias) // self.groups)

        x -= group_mean(x)
        return x * (lax.rsqrt(group_mean(x * x) + self.eps) * self.weight) + self.bias


class _Attention(eqx.Module):
    norm: _GroupNorm
    maps: list[Linear]  # query, key, value, output

    def __call__(self, x: Array) -> Array:
        pixels = self.norm(x).reshape(-1, x.shape[-1])
        q, k, v = (layer(pixels) for layer in self.maps[:3])
        probs = jax.nn.softmax(q @ k.T * x.shape[-1] ** -0.5)
        return x + self.maps[3](probs @ v).reshape(x.shape)


class _Residual(eqx.Module):
    norms: list[_GroupNorm]
    convs: list[_Conv]
    time: Linear
    shortcut: Linear | None
    attention: _Attention | None

    def __call__(self, x: Array, time: Array) -> Array:
        y = self.convs[0](jax.nn.silu(self.norms[0](x))) + self.time(time)
        y = self.convs[1](jax.nn.silu(self.norms[1](y)))
        y += x if self.shortcut is None else self.shortcut(x)
        return y if self.attention is None else self.attention(y)


class UNet(eqx.Module):
    """An unconditional noise predictor, as `load_unet` returns it.

    It is a denoiser in the sense of `editing.pivotal_sample`.

    Attributes:
        image_shape: (height, width, channels) of the images that it was trained on,
            whose values lie in [-1, 1].
        feature_level: The level on the way up whose output is returned as features.
    """

    time: list[Linear]
    first: _Conv
    down: list[tuple[list[_Residual], _Conv | None]]
    middle: list[_Residual]
    up: list[tuple[list[_Residual], _Conv | None]]
    norm: _GroupNorm
    last: _Conv
    image_shape: tuple[int, int, int] = eqx.field(static=True)
    feature_level: int = eqx.field(static=True)
    _betas: tuple[float, float, int] = eqx.field(static=True)

    @property
    def parameter_layout(self) -> Layout:
        """Tells the optimizers that the weights are single layers' kernels."""
        return Layout(stacked=())

    @property
    def alphas_cumprod(self) -> np.ndarray:
        """The fraction of the image's variance that is left at each step of noising."""
        return np.cumprod(1 - np.linspace(*self._betas)).astype(np.float32)

    def __call__(
        self, z: Array, t: ArrayLike, cond: None = None, *, key: Any = None
    ) -> tuple[Array, Array]:
        """Returns the noise that it sees in one image at step t, and its features."""
        z = jnp.asarray(checks.real_array("z", z), self.last.bias.dtype)
        checks.shape("z", z, *self.image_shape)
        checks.instance("cond", cond, type(None), "None for an unconditional model")
        half = len(self.first.bias) // 2
        rates = (1e4 ** (-np.arange(half) / (half - 1))).astype(z.dtype)
        angles = jnp.asarray(checks.scalar("t", t), z.dtype) * rates
        time = jnp.concatenate([jnp.sin(angles), jnp.cos(angles)])
        for layer in self.time:
            time = jax.nn.silu(layer(time))

        skips = [self.first(z)]
        for blocks, shrink in self.down:
            for block in blocks:
                skips.append(block(skips[-1], time))
            if shrink is not None:
                skips.append(shrink(skips[-1]))
        x = self.middle[1](self.middle[0](skips[-1], time), time)
        levels = []
        for blocks, grow in self.up:
            for block in blocks:
                x = block(jnp.concatenate([x, skips.pop()], -1), time)
            levels.append(x)
            if grow is not None:
                x = grow(x.repeat(2, 0).repeat(2, 1))
        return self.last(jax.nn.silu(self.norm(x))), levels[self.feature_level]


class _Parts:
    """Makes the layers from the weights, by the names that diffusers gives them."""

    def __init__(self, config: Settings, weight: Callable[..., Any]) -> None:
        self.weight, self.time_width = weight, 4 * config["block_out_channels"][0]
        self.groups = config.size("norm_num_groups", 32)
        self.eps = config.get("norm_eps", 1e-5)

    def linear(self, name: str, m: int, n: int, *window: int) -> Linear:
        matrix = self.weight(f"{name}.weight", n, m, *window).reshape(n, m)
        return Linear(matrix.T, self.weight(f"{name}.bias", n))

    def conv(self, name: str, m: int, n: int, stride: int = 1) -> _Conv:
        kernel = self.weight(f"{name}.weight", n, m, 3, 3).transpose(2, 3, 1, 0)
        return _Conv(kernel, self.weight(f"{name}.bias", n), stride)

    def norm(self, name: str, n: int) -> _GroupNorm:
        scale, bias = (self.weight(f"{name}.{x}", n) for x in ("weight", "bias"))
        return _GroupNorm(scale, bias, self.groups, self.eps)

    def attention(self, name: str, n: int) -> _Attention:
        def maps(*names: str) -> list[Linear]:
            return [self.linear(f"{name}.{x}", n, n) for x in names]

        try:
            found = maps("to_q", "to_k", "to_v", "to_out.0")
        except ValueError:
            found = maps("query", "key", "value", "proj_attn")
        return _Attention(self.norm(f"{name}.group_norm", n), found)

    def residual(self, level: str, i: int, m: int, n: int, attends: bool) -> _Residual:
        name = f"{level}.resnets.{i}"
        return _Residual(
            [self.norm(f"{name}.norm1", m), self.norm(f"{name}.norm2", n)],
            [self.conv(f"{name}.conv1", m, n), self.conv(f"{name}.conv2", n, n)],
            self.linear(f"{name}.time_emb_proj", self.time_width, n),
            None if m == n else self.linear(f"{name}.conv_shortcut", m, n, 1, 1),
            self.attention(f"{level}.attentions.{i}", n) if attends else None,
        )


def _levels(config: Settings, parts: _Parts) -> tuple[list, list, list]:
    widths, depth = config["block_out_channels"], config.size("layers_per_block")

    def attends(way: str, level: int) -> bool:
        kind, plain = config[f"{way}_block_types"][level], f"{way.title()}Block2D"
        if kind not in (plain, f"Attn{plain}"):
            raise config.error(f"blocks of the type {kind} are not supported.")
        return kind != plain

    down, up, skips = [], [], [widths[0]]
    for level, n in enumerate(widths):
        name, blocks, shrink = f"down_blocks.{level}", [], None
        for i in range(depth):
            blocks.append(parts.residual(name, i, skips[-1], n, attends("down", level)))
            skips.append(n)
        if level < len(widths) - 1:
            shrink = parts.conv(f"{name}.downsamplers.0.conv", n, n, 2)
            skips.append(n)
        down.append((blocks, shrink))
    m = widths[-1]
    middle = [parts.residual("mid_block", i, m, m, i == 0) for i in range(2)]
    for level, n in enumerate(reversed(widths)):
        name, blocks, grow = f"up_blocks.{level}", [], None
        for i in range(depth + 1):
            m += skips.pop()
            blocks.append(parts.residual(name, i, m, n, attends("up", level)))
            m = n
        if level < len(widths) - 1:
            grow = parts.conv(f"{name}.upsamplers.0.conv", n, n)
        up.append((blocks, grow))
    return down, middle, up


def _build(config: Settings, schedule: Settings, parts: _Parts, level: int) -> UNet:
    size, channels = config.size("sample_size"), config.size("in_channels")
    n, steps = config["block_out_channels"][0], schedule.size("num_train_timesteps")
    down, middle, up = _levels(config, parts)
    model = UNet(
        [
            parts.linear("time_embedding.linear_1", n, 4 * n),
            parts.linear("time_embedding.linear_2", 4 * n, 4 * n),
        ],
        parts.conv("conv_in", channels, n),
        down,
        middle,
        up,
        parts.norm("conv_norm_out", n),
        parts.conv("conv_out", n, channels),
        (size, size, channels),
        level,
        (schedule["beta_start"], schedule["beta_end"], steps),
    )
    return jax.device_put(model)


def load_unet(
    name: Name, *, feature_level: int = -2, revision: str | None = None
) -> UNet:
    """Loads a U-Net of DDPM's form. It raises as `load_language_model` does.

    Args:
        name: A folder that diffusers saved a pipeline in, or its subfolder "unet", or
            one with the files of "unet" and "scheduler" side by side. Or a name on the
            hub, such as "google/ddpm-cifar10-32".
        feature_level: The level on the way up whose output is returned as features. The
            default has half the image's resolution.
        revision: The hub's branch, tag or commit.

    Examples:
        >>> from jaxopt_suite import pretrained
        >>> pretrained.load_unet("google/ddpm-cifar10-32").image_shape  # doctest: +SKIP
        (32, 32, 3)
    """
    wanted = "config.json", _WEIGHTS
    patterns = [*wanted, *(f"unet/{x}" for x in wanted), *_SCHEDULES[:2]]
    files = Files(name, revision, patterns)
    inside = "unet/" if files.has("unet/config.json") else ""
    config = files.settings(f"{inside}config.json")
    if config.get("_class_name") is None and "model_type" in config:
        raise config.error(f"it describes a {config['model_type']}, not a U-Net.")
    config.only(_class_name=("UNet2DModel",))
    # Where a setting is absent, diffusers takes these, which are not DDPM's.
    absent = {
        "attention_head_dim": 8,
        "downsample_padding": 1,
        "freq_shift": 0,
        "flip_sin_to_cos": True,
    }
    Settings(absent | config, config.error).only(
        attention_head_dim=(None,),
        downsample_padding=(0,),
        freq_shift=(1,),
        flip_sin_to_cos=(False,),
        act_fn=("silu",),
        center_input_sample=(False,),
        mid_block_scale_factor=(1,),
        time_embedding_type=("positional",),
        resnet_time_scale_shift=("default",),
        attn_norm_num_groups=(None,),
        class_embed_type=(None,),
        num_class_embeds=(None,),
    )
    schedule = files.settings(next(filter(files.has, _SCHEDULES), _SCHEDULES[0]))
    schedule.only(
        beta_schedule=("linear",),
        trained_betas=(None,),
        prediction_type=("epsilon",),
        rescale_betas_zero_snr=(False,),
    )
    widths = config["block_out_channels"]
    level = checks.count("feature_level", feature_level, -len(widths))
    checks.in_range("feature_level", level, -len(widths), len(widths))
    with files.weights(inside + _WEIGHTS) as weight:
        return _build(config, schedule, _Parts(config, weight), level)
