import json
import subprocess

from tests.conftest import ROOT
from tests.export.helpers import require_installed


def test_node_example_matches_reference_frame(bundle):
    require_installed(ROOT / "examples/node/node_modules")
    output = subprocess.check_output(["node", ROOT / "examples/node/embed.ts", bundle])
    cosines = json.loads(output)["cosines"]
    assert len(cosines) == 5
    assert min(cosines) >= 0.995
