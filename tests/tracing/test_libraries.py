"""What a trace changes in other libraries. Mocks take the place of those that could reach a server."""

import sys
from types import ModuleType

import pytest
import torch

from labkit import InputError, fake_cuda


@pytest.fixture
def mock_module(monkeypatch):
    def install(name, **members):
        module = ModuleType(name)
        vars(module).update(members)
        monkeypatch.setitem(sys.modules, name, module)
        return module

    return install


def test_trackers_are_turned_off_for_the_length_of_the_block(mock_module):
    class SummaryWriter:
        def __init__(self, logdir=None):
            self.logdir = logdir

    uris = []
    wandb = mock_module("wandb", init=lambda **options: options)
    mlflow = mock_module("mlflow", set_tracking_uri=uris.append)
    mock_module("tensorboardX.writer", SummaryWriter=SummaryWriter)
    mock_module("swanlab")  # as its folder of logs is imported
    with fake_cuda():
        assert wandb.init(mode="online") == {"mode": "disabled"}
        assert SummaryWriter(logdir="runs").logdir not in ("runs", None)
        mlflow.set_tracking_uri("mine")
    assert wandb.init() == {} and SummaryWriter("runs").logdir == "runs" and not uris


def test_the_hub_gets_no_push_and_sends_no_weights(mock_module):
    class HfApi:
        def create_commit(self):
            raise AssertionError("pushed")

    def hf_hub_download(repo_id, filename, local_files_only=False, force_download=False):
        if local_files_only:
            raise FileNotFoundError(filename)
        return filename

    mock_module("huggingface_hub.hf_api", HfApi=HfApi)
    hub = mock_module("huggingface_hub.file_download", hf_hub_download=hf_hub_download)
    with pytest.raises(InputError, match="would change a repository"), fake_cuda():
        HfApi().create_commit()
    with pytest.raises(InputError, match="would download model.safetensors"), fake_cuda():
        assert hub.hf_hub_download("a/b", "config.json") == "config.json"
        hub.hf_hub_download("a/b", "model.safetensors")


def test_an_installed_tritons_kernel_is_skipped_and_what_it_writes_is_unknown(mock_module):
    def count(out):
        tl.store(out, 7)  # noqa: F821

    class JITFunction:
        def __init__(self):
            self.fn = count

        def run(self, *args, grid):
            raise AssertionError("launched")

    mock_module("triton.runtime.jit", JITFunction=JITFunction)
    with fake_cuda() as run:
        counts = torch.zeros(4, dtype=torch.long, device="cuda")
        JITFunction().run(counts, grid=(1,))
        counts.tolist()
    assert any("made up" in note and "test_libraries.py" in note for note in run.timeline.warnings)
