"""The mapping from a network to its objective."""

from cdpm.training.models.cdpm_net import Cdpm
from cdpm.training.models.dml import Dml
from cdpm.training.models.mgn import Mgn
from cdpm.training.models.network import Network
from cdpm.training.models.vit import Vit
from cdpm.training.objectives.base import Objective
from cdpm.training.objectives.cdpm import CdpmObjective
from cdpm.training.objectives.dml import DmlObjective
from cdpm.training.objectives.mgn import MgnObjective
from cdpm.training.objectives.vit import VitObjective
from cdpm.training.recipe import Loss


def build_objective(network: Network, loss: Loss, class_count: int) -> Objective:
    if isinstance(network, Cdpm):
        return CdpmObjective(network, loss, class_count)
    if isinstance(network, Dml):
        return DmlObjective(network, loss)
    if isinstance(network, Vit):
        return VitObjective(network, loss, class_count)
    assert isinstance(network, Mgn)
    return MgnObjective(network, loss, class_count)
