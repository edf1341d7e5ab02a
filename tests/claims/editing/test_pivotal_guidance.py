import pytest

from tests.pretrained.hub import fetch
from tests.support import load_example

pytestmark = pytest.mark.claims


def test_both_stages_help_on_digits():
    figures = load_example("editing/pivotal_digits").experiment(2000, 100)[0]
    print(figures)
    overlap = "overlap, localization weight"
    assert figures[f"{overlap} 0.02"] > figures[f"{overlap} 0.0"]
    assert (
        figures["RMSE, both"] < figures["RMSE, pivot alone"] < figures["RMSE, neither"]
    )
    assert figures["RMSE, both"] < figures["RMSE, guidance alone"]


@pytest.fixture(scope="module")
def cifar():
    example = load_example("editing/pivotal_cifar")
    table = fetch(lambda name: example.experiment(name, 8), "google/ddpm-cifar10-32")[0]
    print(table)
    return table


def test_guidance_lowers_the_error_by_a_tenth(cifar):
    assert cifar["guided"][0] <= 0.9 * cifar["pivot alone"][0]


def test_guidance_brings_back_detail(cifar):
    assert cifar["guided"][1] >= cifar["pivot alone"][1] + 0.15


def test_the_mask_spares_the_background(cifar):
    assert cifar["guided"][2] < cifar["guided, no gradient mask"][2]
