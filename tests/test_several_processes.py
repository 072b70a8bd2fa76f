"""Two real processes under `accelerate launch` give what one gives.

Starting them is the cost, so one launch runs this file as a script. Each process
goes through the commands of `script` and notes what it saw. The tests read that.
"""

import contextlib
import hashlib
import io
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from medcl_nb import Fit, Head, InputError, Learner, Method, Results, Sweep
from medcl_nb.apps.cli import main
from medcl_nb.base.files import locked
from medcl_nb.data.batches import Loader
from medcl_nb.data.phantoms import write_phantom_sites
from medcl_nb.learning import phases, runs
from medcl_nb.learning.checkpoint import Checkpoint
from medcl_nb.learning.folder import to_bytes
from medcl_nb.learning.model import build
from medcl_nb.methods.contract import learned_state
from medcl_nb.methods.registry import METHODS
from medcl_nb.models.checkpoints import write_tiny_checkpoint

TRAIN, VALID, TEST = 11, 1, 3  # batches of 5, 5 and 1: no size divides by two
RANDOM = {"der++", "moe-adapters", "ranpac"}  # replay or dropout: other draws
NO_PICTURES = mock.patch("matplotlib.figure.Figure.savefig", mock.Mock())
OWN = f"{Path(__file__).stem}:Tally"


class Tally(Method):
    """Counts each image's visits. Plain descent shows a wrongly scaled gradient."""

    def __init__(self, backbone):
        super().__init__(backbone)
        self.head, self.norm = Head(backbone.width), torch.nn.BatchNorm1d(1)
        self.unused = torch.nn.Parameter(torch.ones(1))
        self.register_buffer("fitted", torch.zeros(TRAIN))
        self.register_buffer("swept", torch.zeros(TRAIN, dtype=torch.float64))
        self.register_buffer("held_out", torch.zeros(()))

    def grow(self, stage):
        self.head.grow(len(stage.classes))

    def forward(self, images):
        return self.head(self.backbone(images))

    def loss(self, batch):
        self.fitted += batch.whole(batch.rows).bincount(minlength=TRAIN)
        self.norm(batch.images.reshape(-1, 1))
        return self.cross_entropy(batch)

    def phases(self):
        trained = [*self.head.parameters(), self.unused]

        def visits(batch):  # float32 would lose the small part
            return {"rows": batch.rows.bincount(minlength=TRAIN).double() * (1 + 1e-12)}

        def count(batch):
            return {"count": torch.ones_like(batch.labels).sum()}

        return [
            Fit(
                trained,
                self.loss,
                lambda *_: torch.optim.SGD(trained, 0.1, 0, 0, 0.1),
                False,
            ),
            Sweep(visits, lambda sums: self.swept.add_(sums["rows"])),
            Sweep(count, lambda sums: self.held_out.add_(sums["count"]), True),
        ]


def commands(root, out):
    """By name, in order: what both one process and two are asked."""
    a, b, c = (root / f"synthetic-{name}" for name in ("clear", "soft", "grainy"))
    tiny = ["--backbone", root / "tiny", "--pixels", 32, "--set", "precision=fp32"]
    tiny += ["--batch-size", 5, "--epochs", 2, "--lr", 0.01]
    words = {
        name: ["run", a, b, "--out", out / name, "--method", name, *tiny]
        for name in METHODS
    }
    words["ranpac"] += ["--set", "lift=32"]
    step = ["--method", "uniprompt", "--epochs", 1, "--batch-size", TRAIN]
    model, cache = out / "learned", ["--cache", root / f"cache-{out.name}"]
    return words | {
        "step": ["learn", out / "step", a, *tiny, *step],
        "tally": ["learn", out / "tally", a, *tiny, "--method", OWN],
        "learn": ["learn", model, a, *tiny, *cache],
        "calibrate": ["calibrate", model, b, "--risk", 0.3, "--batch-size", 1],
        "evaluate": ["evaluate", model, c, "--all", "--out", out / "evaluate"],
        "predict": ["predict", model, root / "new", "--out", out / "predict.csv"],
        "compare": [
            "compare",
            a,
            "--methods",
            "ridge",
            "--out",
            out / "compare",
            *tiny,
        ],
    }


@NO_PICTURES
def script(root):
    out, rank = root / "two", int(os.environ["RANK"])
    words, notes = commands(root, out), {"writes": [], "states": [], "said": {}}

    def watch_writes(event, details):
        opens = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if opens or event in ("os.rename", "os.remove", "os.mkdir"):
            notes["writes"] += [str(details[0])] * str(details[0]).startswith(str(out))

    def learn_and_note(*arguments, learn=runs.learn_site):
        model = learn(*arguments)
        state = to_bytes(learned_state(model.method))
        notes["states"].append(hashlib.sha256(state).hexdigest())
        return model

    def medcl(*arguments):
        sys.argv[1:] = map(str, arguments)
        runpy.run_module("medcl_nb", run_name="__main__")

    def note(name, *arguments):
        with (
            contextlib.redirect_stdout(io.StringIO()) as said,
            contextlib.redirect_stderr(said),
        ):
            try:
                medcl(*arguments)
            except (SystemExit, RuntimeError) as end:
                notes["said"][name] = [end.args[0], said.getvalue()]

    def save_then_fail(checkpoint, facts, tensors, save=Checkpoint.save):
        save(checkpoint, facts, tensors)
        if rank == 1 and checkpoint.stage == 1 and facts["done"] in (1, 5):
            raise RuntimeError("power cut")  # after an epoch, or a batch of a sweep

    sys.addaudithook(watch_writes)
    with (
        mock.patch.object(runs, "learn_site", learn_and_note),
        mock.patch("medcl_nb.learning.learner.learn_site", learn_and_note),
    ):
        for name, arguments in words.items():
            note(name, *arguments)
    for name in ("der++", "ridge"):
        again = [*words[name], "--out", out / f"resumed-{name}"]
        with (
            mock.patch.object(Checkpoint, "save", save_then_fail),
            mock.patch.object(phases, "SWEEP_SAVE_SECONDS", 0),
        ):
            note(f"broken {name}", *again)
        note(f"resumed {name}", *again)
    note("both refuse", *words["ridge"], "--seed", 1)
    note("the first refuses", *words["ridge"], "--out", root / "locked")
    (root / f"notes-{rank}.json").write_text(json.dumps(notes))
    if rank == 1:  # the second process alone meets an error, in the middle of a fit
        Loader.read = mock.Mock(side_effect=InputError("a.png: the disk is gone."))
    medcl(*words["uniprompt"], "--out", out / "failed")


def write_inputs(root):
    write_tiny_checkpoint(root / "tiny")
    splits = ["train"] * TRAIN + ["valid"] * VALID + ["test"] * TEST
    for site in write_phantom_sites(root, images=len(splits), size=40):
        table = pd.read_csv(site / "labels.csv")[["image", "label"]]
        table.assign(split=splits).to_csv(site / "labels.csv", index=False)
    (root / "new").mkdir()
    for number, image in enumerate(sorted(site.glob("images/*"))[:5]):
        (root / f"new/{number}.png").write_bytes(image.read_bytes())
    (root / "new/1.png").write_text("no picture")  # these two fall to the second
    Image.new("RGB", (40, 40)).save(root / "new/3.png")


class Launch:
    """A finished launch, and the same commands in this process on demand."""

    def __init__(self, root, device):
        self.root, self.two, self.one = root, root / "two", root / "one"
        self.tolerance = 1e-4 if device == "cpu" else 1e-2
        write_inputs(root)
        flags = "--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1"
        launcher = [Path(sys.executable).with_name("accelerate"), "launch"]
        with (
            locked(root / "locked"),
            subprocess.Popen(
                [*launcher, *flags.split(), "--main_process_port", "0", __file__, root],
                env=os.environ | {"ACCELERATE_USE_CPU": str(device == "cpu")},
                stderr=subprocess.PIPE,
                text=True,
            ) as process,
        ):
            try:
                self.err = process.communicate(timeout=600)[1]
            finally:
                process.terminate()  # the launcher passes it on
        self.status, files = process.returncode, sorted(root.glob("notes-*.json"))
        assert len(files) == 2, self.err
        self.first, self.second = (json.loads(file.read_text()) for file in files)

    @NO_PICTURES
    def alone(self, *names):
        for name in names:
            main([str(word) for word in commands(self.root, self.one)[name]])

    def assert_same(self, file, other=None, tolerance=None):
        tables = map(pd.read_csv, (self.two / file, other or self.one / file))
        pd.testing.assert_frame_equal(*tables, atol=tolerance or self.tolerance, rtol=0)


needs_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="no two GPUs")


@pytest.fixture(
    scope="module",
    params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_gpus])],
)
def launch(request, tmp_path_factory):
    return Launch(tmp_path_factory.mktemp("launch"), request.param)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_runs_and_opens_in_one_process(launch, method):
    assert launch.first["said"][method][0] == 0, launch.first["said"][method][1]
    results = json.loads((launch.two / method / "results.json").read_text())
    assert [stage["processes"] for stage in results["training"]] == [2, 2]
    table = pd.read_csv(launch.two / method / "predictions.csv")
    assert (
        len(table) == len(table.drop_duplicates(["stage", "site", "image"])) == 4 * TEST
    )
    last = table[-TEST:]
    images = [launch.root / "synthetic-soft" / image for image in last["image"]]
    opened = Learner.load(launch.two / method / "model").predict(images)
    assert np.allclose(opened["p_benign"], last["p_benign"], atol=launch.tolerance)
    if method not in RANDOM:
        launch.alone(method)
        launch.assert_same(f"{method}/predictions.csv")


def test_a_step_is_that_of_one_process(launch):
    launch.alone("step")
    one, two = (Learner.load(out / "step").method for out in (launch.one, launch.two))
    torch.testing.assert_close(
        learned_state(two), learned_state(one), atol=launch.tolerance, rtol=0
    )


def test_each_image_counts_once(launch):
    launch.alone("tally")
    one, two = (
        Learner.load(out / "tally", OWN).method for out in (launch.one, launch.two)
    )
    assert two.fitted.tolist() == [2] * TRAIN and two.held_out == VALID
    assert two.swept.tolist() == [1 + 1e-12] * TRAIN
    assert two.unused == 1  # a zero gradient would have let the weight decay at it
    torch.testing.assert_close(two.head.weight, one.head.weight)


def test_the_pool_grows_and_only_its_new_rows_train(launch):
    learner = Learner.load(launch.two / "uniprompt/model")
    model = learner._model
    fresh = build(model.recipe, model.method.backbone, model.sites).method.pool
    after, before = model.method.pool, learner.rollback().method.pool
    assert (len(before.keys), len(after.keys)) == (500, 600)
    assert torch.equal(after.values.shares[0], before.values.newest)
    assert (after.values.newest != fresh.values.newest).all()


def test_all_processes_hold_the_same_model_and_memory(launch):
    assert len(set(launch.first["states"])) >= 2 * len(METHODS)
    assert launch.first["states"] == launch.second["states"]
    memory = Learner.load(launch.two / "der++/model").method.memory
    best = json.loads((launch.two / "der++/results.json").read_text())["training"]
    assert memory.seen == TRAIN * sum(stage["best_epoch"] for stage in best)


def test_the_other_commands_give_the_same(launch):
    launch.alone("learn", "calibrate", "evaluate", "predict", "compare")
    for file in ("evaluate/", "compare/ridge/seed0-order0/"):
        launch.assert_same(file + "predictions.csv")
    launch.assert_same("predict.csv")
    table = pd.read_csv(launch.two / "predict.csv")
    assert list(table["status"] == "ok") == [True, False, True, True, True]
    assert "blank" in table["reason"][3] and launch.first["said"]["predict"][0] == 3


def test_one_process_writes_and_speaks(launch):
    assert launch.first["writes"] and not launch.second["writes"]
    assert {said for _, said in launch.second["said"].values()} == {""}


@pytest.mark.parametrize("method", ["der++", "ridge"])
def test_a_fault_stops_both_and_the_run_resumes(launch, method):
    said = launch.first["said"]
    assert said[f"broken {method}"][0] == "Process 1 failed: RuntimeError('power cut')"
    assert "after 1 of 2 sites" in said[f"resumed {method}"][1]
    assert "epoch 1/" not in said[f"resumed {method}"][1]
    resumed = launch.two / f"resumed-{method}/predictions.csv"
    launch.assert_same(f"{method}/predictions.csv", resumed, launch.tolerance**2)


def test_a_user_s_error_ends_both_with_one_message(launch):
    for name, message in [
        ("both refuse", "holds another run"),
        ("the first refuses", "another process is writing"),
    ]:
        status, said = launch.first["said"][name]
        assert (status, said.count("error: ")) == (2, 1) and message in said
    assert launch.status != 0 and launch.err.count("the disk is gone") == 1
    assert "error: a.png: the disk is gone." in launch.err


def test_an_experiment_trains_in_subprocesses(
    medcl, sites, backbone, tmp_path, monkeypatch
):
    if torch.cuda.device_count() == 1:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    given = {"backbone": backbone, "pixels": 32, "test_share": 0.3}
    words = [word for pair in given.items() for word in ("-p", *pair)]
    words += ["-p", "sites", sites[0], "--out", tmp_path / "out"]
    medcl("experiment", "continual", *words, "--processes", 2)
    two = Results.load(tmp_path / "out")
    one = Learner(backbone=backbone, pixels=32, precision="fp32").run(
        sites[:1], test_share=0.3
    )
    assert two.info["training"][0]["processes"] == 2
    tolerance = 0.05 if two.info["bf16"] else 1e-4
    pd.testing.assert_frame_equal(two.predictions, one.predictions, atol=tolerance)


if __name__ == "__main__":
    script(Path(sys.argv[1]))
