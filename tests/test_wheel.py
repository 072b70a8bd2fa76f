"""The wheel works on its own, outside the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_wheel_demonstrates_experiments_and_federates(tmp_path, tiny, backbone):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    (wheel,), target = tmp_path.glob("*.whl"), tmp_path / "installed"
    install = [
        "-m",
        "pip",
        "install",
        "-q",
        "--no-deps",
        "--no-index",
        "--target",
        target,
    ]
    subprocess.run([sys.executable, *install, wheel], check=True)

    def run(*words):
        environment = os.environ | {"PYTHONPATH": str(target)}
        return subprocess.check_output(
            [sys.executable, *words], cwd=tmp_path, env=environment, text=True
        )

    assert run("-c", "import medcl_nb; print(medcl_nb.__file__)").startswith(
        str(target)
    )
    medcl = target / "bin/medcl"
    assert "synthetic data" in run(
        medcl, "demo", "--out", "demo", "--limit", "20", *tiny
    )

    parameters = {
        "sites": "demo/sites/synthetic-soft,demo/sites/synthetic-clear",
        "method": "os-prompt++",
        "seed": "7",
    }
    parameters |= {"backbone": backbone, "pixels": "32", "epochs": "1", "limit": "20"}
    words = [word for pair in parameters.items() for word in ("-p", *pair)]
    run(medcl, "experiment", "continual", "--out", "experiment", *words)
    results = json.loads((tmp_path / "experiment/results.json").read_text())
    assert (results["method"], results["settings"]["seed"]) == ("os-prompt++", 7)
    assert results["sites"] == ["synthetic-soft", "synthetic-clear"]
    assert "image/png" in (tmp_path / "experiment/continual.ipynb").read_text()

    centres = [f"--centre={site}" for site in parameters["sites"].split(",")]
    assert "bytes sent" in run(medcl, "federate", *centres, "--out", "both", *tiny)
