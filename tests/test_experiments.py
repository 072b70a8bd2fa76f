"""Every experiment notebook runs, on a tiny model."""

import json
from pathlib import Path

import pandas as pd
import papermill
import pytest
from PIL import Image

from medcl_nb import experiment
from medcl_nb.apps.studies.run_store import Arm, RunStore
from medcl_nb.data.phantoms import write_phantom_masks, write_phantom_sites

NOTEBOOKS = sorted((Path(__file__).parent.parent / "nbs/experiments").glob("*.ipynb"))
FEW = {
    "findings": {"folds": 2, "penalties": 1, "sensitivity": 0.5},
    "privacy": {"epsilons": "8", "repeats": 1},
    "masks": {"folds": 2, "rates": "0.01"},
    "service": {"forms": "onnx", "width": 16, "images": 2, "repeats": 1}
    | {"requests": 10, "clients": 2},
    "scaling": {"centres": "1,2", "methods": "fedavg"},
    "secure": {"methods": "ridge", "features": "computed"},
    "ablations": {"study": "head,tuning", "tuned": "uniprompt.lr", "values": "0.001"},
    "volumes": {"study": "masks,phantoms", "volumes": 10, "phantoms": 8, "slices": 2},
    "encoders": {"adapter_lr": "0.03"},
    "audit": {"repeats": 2, "copies": 3},
    "benchmark": {"methods": "uniprompt,os-prompt"},
    "powderless": {"study": "grid,time,fields,unknown", "methods": "powderless"}
    | {"modalities": "ensemble", "cases": 2, "limit": 8, "per_centre": 1},
    "screening": {"folds": 2, "splits": 2, "sensitivity": 0.5, "risk": 0.5}
    | {"grades": "benign,malignant", "width": 16},
    "referral": {"folds": 2, "splits": 3, "risks": "0.2", "maps": 1},
}
WRITES = {
    "privacy": {"curve.csv": 2, "membership.csv": 4},
    "masks": {"scores.csv": 21, "stages.csv": 4, "referral.csv": 6},
    "service": {"service-latency.csv": 1, "service-load.csv": 1},
    "scaling": {"scaling.csv": 2},
    "ablations": {"scores.csv": 2, "head/stages.csv": 8, "validation.csv": 1},
    "volumes": {"stages.csv": 2, "planes.csv": 5, "phantoms.csv": 4},
    "audit": {"flips.csv": 2, "copies.csv": 6},
    "benchmark": {"scores.csv": 2, "stages.csv": 8, "classes.csv": 4},
    "referral": {"misses.csv": 8, "foreign.csv": 9, "quality.csv": 20, "maps.csv": 1},
    "powderless": {"counts.csv": 4, "grid.csv": 1, "fields.csv": 3, "unknown.csv": 3},
    "screening": {"joins.csv": 6, "screening.csv": 2, "abstentions.csv": 6}
    | {"promises.csv": 12},
    "encoders": {"choices.csv": 25, "ceiling.csv": 2},
    "prompts": {"spread.csv": 6, "similarity.csv": 4}
    | {"forgetting.csv": 10, "gradients.csv": 2},
}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """Two small sites and one folder of runs, so that nothing is trained twice."""
    folder = tmp_path_factory.mktemp("experiments")
    sites = write_phantom_sites(folder, images=40, size=32)[:2]
    return {"sites": sites, "runs": folder / "runs", "test_share": 0.3}


@pytest.fixture(autouse=True)
def no_kernel(monkeypatch, run_notebook):
    """papermill sets the parameters, and a fork runs the cells: kernels start slowly.

    The wheel's test and that of several processes start real ones.
    """

    def execute(source, draft, values, prepare=papermill.execute_notebook, **options):
        prepare(source, draft, values, prepare_only=True, **options)
        text = Path(draft).read_text("utf-8")
        Path(draft).write_text(
            text.replace("skip_exec: true", "skip_exec: false"), "utf-8"
        )
        run_notebook(draft, save=True)

    monkeypatch.setattr(papermill, "execute_notebook", execute)


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)
def test_the_notebook_runs(notebook, backbone, shared, tmp_path, request):
    name, known = notebook.stem, papermill.inspect_notebook(str(notebook))
    given = {"backbone": backbone, "pixels": 32} | FEW.get(name, {})
    if "epochs" in known:
        given["epochs"] = 1
    if "others" in known:
        given["others"] = backbone
    if "text_backbone" in known:
        given["text_backbone"] = request.getfixturevalue("text_backbone")
    if name in WRITES:
        given |= {key: value for key, value in shared.items() if key in known}
    if "mask_column" in known:
        given["sites"] = write_phantom_masks(tmp_path, images=12, size=32)[:2]
    cells = json.loads(experiment(name, tmp_path, **given).read_text("utf-8"))["cells"]
    assert any("data" in output for cell in cells for output in cell.get("outputs", []))
    for file, rows in WRITES.get(name, {}).items():
        assert len(pd.read_csv(tmp_path / file)) == rows
    assert len(list(shared["runs"].glob("uniprompt/*"))) <= 2  # one has a frozen head


def test_the_studies_that_vary_powderless(backbone, tmp_path):
    given = {"backbone": backbone, "pixels": 32, "epochs": 1, "limit": 4, "cases": 2}
    given |= {"methods": "ridge", "modalities": "image"}  # the row of the study tasks
    given |= {"settings": "batch_size=2"}  # in a first step, student and teacher agree
    given |= {"per_centre": 2, "readings": "powderless.dual_weight=100"}
    given |= {"grids": "dual_weight=1,100 energy_weight=0.5,1 sgld_step=1,10000"}
    studies = "tasks,sensitivity,sampler,sharing,readings"
    experiment("powderless", tmp_path, study=studies, **given)

    def read(name, index):
        return pd.read_csv(tmp_path / f"{name}.csv", index_col=index)

    tasks = read("tasks", "tasks")
    assert tasks["bytes"][6] > 1.9 * tasks["bytes"][3]

    table = read("sensitivity", ["setting", "value"])
    for name, default in ("dual_weight", 1), ("energy_weight", 0.5), ("sgld_step", 1):
        assert table["fece"][name, default] == table["fece"].iloc[0]
        assert table["fece"][name].nunique() == 2
    coverage = table["coverage"]["beta"]
    assert coverage.is_monotonic_increasing and coverage.iloc[0] < coverage[1] == 1

    cost = read("sampler", "sampler")["total_gmacs"]
    assert cost["paper"] > 5 * cost["default"]

    borrowed = read("borrowing", "turn")["borrowed"][2].mean()
    found = read("readings", "change")["borrowed"]["default"]
    assert 0 < found == pytest.approx(borrowed, abs=1e-3)
    assert len(list(tmp_path.glob("runs/powderless/*"))) == 5  # none is trained twice


def test_the_paper_profile_takes_small_batches_on_its_skin_downloads(tmp_path):
    rows = [(f"HAM_{n}", f"ISIC_{n}", ("nv", "mel", "bcc")[n % 3]) for n in range(60)]
    table = pd.DataFrame(rows, columns=["lesion_id", "image_id", "dx"])
    table.to_csv(tmp_path / "HAM10000_metadata.csv", index=False)
    for number, image in enumerate(table["image_id"]):
        Image.effect_mandelbrot((32, 32), (-2, -1, number / 40, 1), 50).save(
            tmp_path / f"{image}.jpg"
        )

    def batch(**options):
        bench = RunStore([tmp_path], tmp_path / "runs", profile="paper", **options)
        size = bench.recipe(Arm("uniprompt", "uniprompt")).settings.batch_size
        return size, len(bench.sites[0].cases)

    assert batch() == (16, 40)
    assert batch(settings="batch_size=4") == (4, 40)
    assert batch(labels="paper") == (64, 60)
