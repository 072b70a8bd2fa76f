import os
import sys
from dataclasses import dataclass

import pytest

from medcl_nb.apps.cli import main
from medcl_nb.data.phantoms import write_phantom_sites
from medcl_nb.models.checkpoints import write_tiny_checkpoint

os.environ["MEDCL_PROGRESS"] = "0"


@pytest.fixture(scope="session")
def backbone(tmp_path_factory):
    return write_tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny(backbone):
    """The flags that make a command quick."""
    return ["--backbone", backbone, "--pixels", "32", "--epochs", "2"]


@pytest.fixture
def sites(tmp_path):
    return write_phantom_sites(tmp_path / "sites", images=40, size=40)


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
