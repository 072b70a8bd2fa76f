"""What must hold across processes: a later site, a kill, a second writer."""

import shutil
import signal
import subprocess

import pandas as pd
import pytest

from medcl_nb import Learner


def test_a_new_process_goes_on_without_the_old_images(
    medcl, command, sites, tiny, tmp_path
):
    a, b, c = sites
    flags = ["--method", "uniprompt", "--test-share", "0.3", *tiny]
    medcl("run", a, b, "--out", tmp_path / "unbroken", *flags)
    medcl("learn", tmp_path / "first", a, *flags)
    shutil.rmtree(a)
    model = shutil.move(tmp_path / "first", tmp_path / "travelled")
    subprocess.run(command("learn", model, b), check=True)
    expected = Learner.load(tmp_path / "unbroken/model").predict(c)
    pd.testing.assert_frame_equal(
        Learner.load(model).predict(c), expected, check_exact=True
    )


def hear_ctrl_c():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a background job ignores it


@pytest.fixture
def mid_stage(command):
    """Start a command, and give its process once its second stage has an epoch."""
    processes = []

    def start(model, *words):
        processes.append(
            process := subprocess.Popen(
                command(*words),
                stderr=subprocess.PIPE,
                text=True,
                preexec_fn=hear_ctrl_c,
            )
        )
        for line in process.stderr:
            if line.startswith("synthetic-soft, epoch 2/"):
                process.send_signal(signal.SIGSTOP)
                assert (model / "private/unfinished.safetensors").exists()
                return process
        pytest.fail("The command ended before its second stage.")

    yield start
    for process in processes:
        process.kill()
        process.communicate()


LONG = [
    "--method",
    "uniprompt",
    "--epochs",
    "25",
    "--set",
    "patience=25",
    "--set",
    "patch_share=0.5",
    "--test-share",
    "0.3",
]


def test_a_killed_run_resumes_to_the_same_result(
    medcl, mid_stage, sites, tiny, tmp_path
):
    out = tmp_path / "killed"
    words = ["run", *sites[:2], *tiny, *LONG, "--out"]
    process = mid_stage(out / "model", *words, out)
    assert "another process is writing" in medcl(*words, out, status=2).err
    assert "another process" in medcl("learn", out / "model", sites[2], status=2).err
    process.kill()
    process.wait()
    assert Learner.load(out / "model").sites == ["synthetic-clear"]

    said = medcl(*words, out)
    assert "epoch 2/" not in said.err and "epoch 25/" in said.err
    medcl(*words, tmp_path / "unbroken")
    resumed, unbroken = (
        (folder / "predictions.csv").read_bytes()
        for folder in (out, tmp_path / "unbroken")
    )
    assert resumed == unbroken


def test_ctrl_c_keeps_the_model_and_changed_data_is_refused(
    medcl, mid_stage, sites, tiny, tmp_path
):
    model = tmp_path / "model"
    medcl("learn", model, sites[0], *tiny, *LONG)
    before = (model / "model.json").read_bytes()
    process = mid_stage(model, "learn", model, sites[1])
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGCONT)
    assert "Traceback" not in process.stderr.read()
    assert process.wait() == 130
    assert (model / "model.json").read_bytes() == before

    table = sites[1] / "labels.csv"
    original = table.read_text()
    table.write_text(original.replace("benign", "malignant", 1))
    assert "Cannot resume" in medcl("learn", model, sites[1], status=2).err
    table.write_text(original)
    assert "epoch 1/" not in medcl("learn", model, sites[1]).err
    assert not (model / "private/unfinished.safetensors").exists()
