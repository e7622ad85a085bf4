"""The mapping from a config to its network."""

import torch

from cdpm.training.models.cdpm_net import Cdpm
from cdpm.training.models.config import CdpmConfig, DmlConfig, ModelConfig, VitConfig
from cdpm.training.models.dml import Dml
from cdpm.training.models.mgn import Mgn
from cdpm.training.models.network import Network
from cdpm.training.models.vit import Vit


def build_network(config: ModelConfig) -> Network:
    network: Network
    if isinstance(config, CdpmConfig):
        network = Cdpm(config)
    elif isinstance(config, DmlConfig):
        network = Dml(config)
    elif isinstance(config, VitConfig):
        network = Vit(config)
    else:
        network = Mgn(config)
    network.to(memory_format=torch.channels_last)
    return network
