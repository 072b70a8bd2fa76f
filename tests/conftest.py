import gc
import io
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from unittest import mock

import pandas as pd
import pytest

from medcl_nb.apps.cli import main
from medcl_nb.data.phantoms import write_phantom_sites
from medcl_nb.models.checkpoints import write_tiny_checkpoint
from medcl_nb.models.text import write_tiny_text_checkpoint

os.environ["MEDCL_PROGRESS"] = "0"
os.fsync = lambda file: None  # it guards against a power cut, which no test has
gc.set_threshold(50_000)
PRELOADED = [
    "pytest",
    "matplotlib.pyplot",
    "medcl_nb.federated.network.flower",
    "medcl_nb.learning.learner",
    "medcl_nb.models.checkpoints",
    "nbdev.test",
    "sklearn.metrics",
    "torch._dynamo",
    "transformers.models.bert.modeling_bert",
    "transformers.models.dinov2.modeling_dinov2",
]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file's tests share one worker and its fixtures. Notebooks fill the gaps."""
    items.sort(key=lambda item: item.path.stem == "test_notebooks")
    for item in items:
        if item.path.stem != "test_notebooks":
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    gc.freeze()  # a collection would go through all of torch each time


def _execute(path, save):
    """Run a notebook in this process, and give its traceback if it fails."""
    from nbdev.test import test_nb

    gc.freeze()
    with mock.patch.object(sys, "__stderr__", io.StringIO()) as heard:
        passed = test_nb(path, save=save, profile=False)[0]
    return "" if passed else f"{path}\n{heard.getvalue()}"


@pytest.fixture(scope="session")
def run_notebook():
    """Run a notebook in a new process, forked from one that has torch imported."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(PRELOADED)

    def run(path, save=False):
        with ProcessPoolExecutor(1, forks) as process:
            if trace := process.submit(_execute, path, save).result():
                pytest.fail(trace, pytrace=False)

    return run


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def text_backbone(tmp_path_factory):
    return write_tiny_text_checkpoint(tmp_path_factory.mktemp("tiny-text"))


@pytest.fixture
def tiny(backbone):
    """The flags that make a command quick."""
    return ["--backbone", backbone, "--pixels", "32", "--epochs", "2"]


@pytest.fixture
def sites(tmp_path):
    return write_phantom_sites(tmp_path / "sites", images=40, size=40)


def edit_labels(site, change=lambda rows: rows, **columns):
    """Rewrite a site's table as `change` gives it, with these columns set."""
    table = change(pd.read_csv(site / "labels.csv")).assign(**columns)
    table.to_csv(site / "labels.csv", index=False)


@dataclass
class Said:
    out: str
    err: str


@pytest.fixture
def medcl(capsys):
    """Run a command in this process, and require its exit status."""

    def run(*arguments, status=0):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        said = Said(*capsys.readouterr())
        assert code == status, said.err
        return said

    return run


@pytest.fixture
def command():
    """The words that run a command in a process of its own."""
    return lambda *words: [sys.executable, "-m", "medcl_nb", *map(str, words)]
