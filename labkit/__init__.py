"""Where GPU memory goes in distributed PyTorch training.

The public names are listed in `__init__.pyi`. Each is imported on first use, so `import labkit` loads neither
torch nor Altair.
"""

import lazy_loader

from labkit.common.collector import quick_imports

__version__ = "0.3.0"

_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    with quick_imports():
        return _import_name(name)
