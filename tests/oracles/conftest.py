def pytest_ignore_collect(config):
    """These files import torch, which `make oracles` alone installs."""
    return None if config.option.markexpr == "oracles" else True
