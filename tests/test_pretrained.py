"""Tests on the real DINOv2-small, which is fetched once."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

from medcl_nb import Learner, check_method
from medcl_nb.data.batches import Loader
from medcl_nb.data.phantoms import write_phantom_sites
from medcl_nb.methods.registry import METHODS
from medcl_nb.models.backbone import Backbone

NAME = "facebook/dinov2-small"
BF16_TOLERANCE = 0.05  # in probability; the performance page states it


def test_from_a_file_we_equal_the_stock_model(sites, tmp_path):
    picture = Image.open(sites[0] / "images/case-0-0002.png").resize((413, 300))
    picture.save(tmp_path / "wide.png")
    backbone = Backbone(NAME, 224)
    loader = Loader(backbone.preprocessing, False, torch.device("cpu"))
    (batch,) = loader.batches(pd.DataFrame({"path": [tmp_path / "wide.png"]}), 1)
    inputs = AutoImageProcessor.from_pretrained(NAME)(picture, return_tensors="pt")
    with torch.no_grad():
        expected = AutoModel.from_pretrained(NAME)(**inputs).pooler_output
    torch.testing.assert_close(backbone(batch.images), expected, atol=1e-3, rtol=0)
    assert len(backbone.revision) == 40


@pytest.mark.parametrize("method", ["ridge", "uniprompt"])
def test_a_model_learned_in_fp32_predicts_in_bf16(tmp_path, method):
    first, second, _ = write_phantom_sites(tmp_path, images=40)
    learner = Learner(method, epochs=1, pixels=56, precision="fp32").learn(first)
    images = sorted(second.glob("images/*"))[:4]
    exact, fast = (
        learner.predict(images, precision=name)["p_benign"] for name in ("fp32", "bf16")
    )
    assert 0 < np.abs(exact - fast).max() < BF16_TOLERANCE


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("method", METHODS)
def test_on_a_gpu(method, sites, backbone):
    check_method(method)
    learner = Learner(method, backbone=backbone, pixels=32, epochs=2).learn(sites[0])
    assert all(value.is_cuda for value in learner.method.state_dict().values())
    mixed, exact = (
        learner.predict(sites[1], precision=name)["p_benign"] for name in (None, "fp32")
    )
    assert np.abs(mixed - exact).max() < BF16_TOLERANCE
