"""Tests on real encoders, which are fetched once."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModel

from medcl_nb import InputError, Learner, check_method
from medcl_nb.data.batches import Loader
from medcl_nb.data.phantoms import write_phantom_sites
from medcl_nb.methods.registry import METHODS
from medcl_nb.models.backbone import Backbone
from medcl_nb.models.checkpoints import write_tiny_checkpoint
from medcl_nb.models.encoder import StockEncoder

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


@pytest.mark.parametrize(
    "name", ["microsoft/resnet-50", "google/siglip-base-patch16-224"]
)
def test_other_families_equal_the_stock_model(name, sites):
    picture = Image.open(sites[0] / "images/case-0-0002.png").resize((413, 300))
    encoder = StockEncoder(name, 224)
    steps = encoder.preprocessing
    images = steps.normalise(torch.tensor(steps.shrink(picture))[None])
    inputs = AutoImageProcessor.from_pretrained(name)(picture, return_tensors="pt")
    expected = encoder.stock(**inputs).pooler_output.flatten(1)
    torch.testing.assert_close(encoder(images), expected, atol=1e-3, rtol=0)


def test_the_edges_of_a_wide_image_move_the_answer(sites, backbone, tmp_path):
    plain = Image.open(sites[0] / "images/case-0-0002.png").resize((400, 300))
    painted = plain.copy()
    for left in 0, 360:
        painted.paste("red", (left, 0, left + 40, 300))
    files = [tmp_path / "plain.png", tmp_path / "painted.png"]
    plain.save(files[0])
    painted.save(files[1])

    def change(**settings):
        learner = Learner(backbone=backbone, pixels=32, **settings).learn(sites[0])
        return np.ptp(learner.predict(files)["p_benign"].to_numpy())

    assert change(view="centre") < 1e-3 < change()


def test_ridge_keeps_a_model_on_an_encoder_that_prompts_cannot_open(sites, tmp_path):
    resnet = write_tiny_checkpoint(tmp_path / "resnet", "resnet")
    learner = Learner(backbone=resnet, pixels=32).learn(sites[0])
    learner.save(tmp_path / "model")
    images = sorted(sites[1].glob("images/*"))[:3]
    loaded = Learner.load(tmp_path / "model")
    pd.testing.assert_frame_equal(loaded.predict(images), learner.predict(images))
    with pytest.raises(InputError, match="can open DINOv2, ViT and CLIP"):
        Learner("uniprompt", backbone=resnet, pixels=32)
    with pytest.raises(InputError, match="to fit in this machine's memory"):
        Learner(backbone=resnet, pixels=200_000)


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
