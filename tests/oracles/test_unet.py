import diffusers
import jax
import numpy as np
import pytest
import torch

from jaxopt_suite import pretrained
from tests.pretrained.hub import fetch
from tests.support import assert_close

pytestmark = pytest.mark.oracles


def compare(ours, theirs, scheduler):
    z = np.random.default_rng(0).normal(size=ours.image_shape).astype("f4")
    expected = theirs(torch.tensor(z).permute(2, 0, 1)[None], 300).sample[0]
    found, _ = jax.jit(lambda unet, z: unet(z, 300))(ours, z)
    assert_close(found, expected.permute(1, 2, 0).detach().numpy(), 1e-4)
    assert_close(ours.alphas_cumprod, scheduler.alphas_cumprod.numpy())


def test_a_saved_pipeline_gives_the_noise_that_diffusers_does(tmp_path):
    torch.manual_seed(0)
    theirs = diffusers.UNet2DModel(
        sample_size=8,
        block_out_channels=(8, 16),
        down_block_types=("DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=4,
        attention_head_dim=None,
        downsample_padding=0,
        freq_shift=1,
        flip_sin_to_cos=False,
    )
    scheduler = diffusers.DDPMScheduler()
    diffusers.DDPMPipeline(theirs, scheduler).save_pretrained(tmp_path)
    for folder in (tmp_path, tmp_path / "unet"):
        compare(pretrained.load_unet(folder), theirs, scheduler)


@pytest.mark.filterwarnings("ignore:The `local_dir_use_symlinks` argument")
def test_the_public_unet_gives_the_noise_that_diffusers_does():
    name = "google/ddpm-cifar10-32"
    ours = fetch(pretrained.load_unet, name)
    theirs = diffusers.UNet2DModel.from_pretrained(name, low_cpu_mem_usage=False)
    compare(ours, theirs, diffusers.DDPMScheduler.from_pretrained(name))
