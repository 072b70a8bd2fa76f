"""Continual learning for medical image classifiers. Research software.

The names in `__init__.pyi` are the public interface. They load on first use, so that
importing the package does not import torch.
"""

__version__ = "0.1.0"

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
