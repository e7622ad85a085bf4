import os
import shutil
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from cdpm import CdpmError
from cdpm.export.graph import load_graph, run_graph
from cdpm.runtime.bundle import open_model


@pytest.mark.parametrize("create_link", [os.link, os.symlink])
def test_load_graph_reads_only_listed_weights_and_follows_links(bundle_copy, tmp_path, create_link):
    model = open_model(shutil.copytree(bundle_copy, tmp_path / "linked", copy_function=create_link))
    (spec,) = model.graphs("cpu", "fp32", "fused", None)
    expected = model.load_reference_outputs(None)
    actual = run_graph(load_graph(model, spec), expected["images"])
    np.testing.assert_allclose(actual["vectors"], expected["vectors"], atol=1e-3)
    with pytest.raises(CdpmError, match="does not list"):
        load_graph(replace(model, manifest=msgspec.structs.replace(model.manifest, files={})), spec)
