"""Continual learning for medical image classifiers. Research software.

The names in `__all__` are the public interface. They load on first use, so that
importing the package does not import torch.
"""

__version__ = "0.1.0"

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .apps.bench import bench
    from .apps.case_browser import CaseBrowser
    from .apps.demo import demo
    from .apps.experiments import experiment
    from .apps.risk_slider import RiskSlider
    from .apps.stage_slider import StageSlider
    from .data.check import check
    from .data.errors import InputError
    from .data.sites import Site
    from .federated.invitations import invite
    from .federated.joining import join
    from .federated.serving import serve
    from .federated.simulation import federate
    from .learning.check_method import check_method
    from .learning.compare import compare
    from .learning.learner import Learner
    from .methods.contract import Fit, Method, Sweep
    from .models.backbone import Backbone
    from .data.batches import Batch
    from .models.heads import Head
    from .methods.contract import Stage
    from .scoring.results import Results

__all__ = [
    "Fit",
    "Stage",
    "Head",
    "Batch",
    "Backbone",
    "InputError",
    "Learner",
    "Method",
    "Results",
    "CaseBrowser",
    "RiskSlider",
    "StageSlider",
    "Site",
    "Sweep",
    "bench",
    "check",
    "check_method",
    "compare",
    "demo",
    "experiment",
    "federate",
    "invite",
    "join",
    "serve",
]

_HOMES = {
    "Backbone": "models.backbone",
    "Batch": "data.batches",
    "Head": "models.heads",
    "Stage": "methods.contract",
    "CaseBrowser": "apps.case_browser",
    "RiskSlider": "apps.risk_slider",
    "StageSlider": "apps.stage_slider",
    "Fit": "methods.contract",
    "InputError": "data.errors",
    "Learner": "learning.learner",
    "Method": "methods.contract",
    "Results": "scoring.results",
    "Site": "data.sites",
    "Sweep": "methods.contract",
    "bench": "apps.bench",
    "check": "data.check",
    "check_method": "learning.check_method",
    "compare": "learning.compare",
    "demo": "apps.demo",
    "experiment": "apps.experiments",
    "federate": "federated.simulation",
    "invite": "federated.invitations",
    "join": "federated.joining",
    "serve": "federated.serving",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".{_HOMES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
