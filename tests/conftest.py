import gc
import os
import random
import sys
import tempfile
import uuid
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parent.parent


def pytest_configure(config):
    """A kernel's TCP ports are chosen before it binds them, and another process can take one in between."""
    if sys.platform == "win32":
        return
    from jupyter_client import KernelManager

    sockets, patch, usual = tempfile.TemporaryDirectory(), pytest.MonkeyPatch(), KernelManager.__init__

    def on_unix_sockets(self, *args, **settings):
        usual(self, *args, transport="ipc", ip=os.path.join(sockets.name, uuid.uuid4().hex[:8]), **settings)

    patch.setattr(KernelManager, "__init__", on_unix_sockets)
    patch.setenv("JUPYTER_DATA_DIR", sockets.name)  # where copies of the labs are signed
    config.add_cleanup(sockets.cleanup)
    config.add_cleanup(patch.undo)


def pytest_make_parametrize_id(val, argname):
    """Bytes can hold a timestamp, as gzip's do, and workers whose test ids differ run nothing."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="module", autouse=True)
def small_heap():
    """`fake_cuda` records every object that the collector can see, which would include all earlier tests'."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    """No test's random numbers depend on which tests ran before it."""
    random.seed(0)
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def reference_data():
    """Other people's snapshots and configs, which the project may not redistribute."""
    folder = Path(os.environ.get("LABKIT_REFERENCE_DATA", ROOT.parent / "shared"))
    if not (folder / "snapshots").is_dir():
        pytest.skip("third-party reference files are absent; point LABKIT_REFERENCE_DATA at them")
    return folder


@pytest.fixture
def tensors_only(monkeypatch):
    """No workspaces and no scratch space, for a comparison with arithmetic or with a CPU, which have none."""
    monkeypatch.setattr("labkit.tracing.device.mode.SCRATCH", {})
    monkeypatch.setattr("labkit.hardware.Gpu.blas_workspace", 0)
