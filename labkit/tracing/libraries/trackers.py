"""A trace's losses are made up, so they must not reach an experiment tracker.

Weights & Biases, TensorBoard, MLflow, Comet, Neptune, ClearML and SwanLab are turned off or sent to a
temporary folder. Only Trainer's reporting is tested with the real libraries.
"""

import tempfile
from types import ModuleType
from typing import Any

from labkit.common.patching import Patches
from labkit.tracing.notes import Notes
from labkit.tracing.patching import Function, nothing, replace_on_import, wrap_on_import


def adapt(patches: Patches, notes: Notes) -> None:
    folder = patches.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
    patches.environment(
        WANDB_MODE="disabled",
        COMET_MODE="DISABLED",
        COMET_START_ONLINE="0",
        NEPTUNE_MODE="debug",
        SWANLAB_MODE="disabled",
        CLEARML_OFFLINE_MODE="1",
        DISABLE_MLFLOW_INTEGRATION="TRUE",
        MLFLOW_TRACKING_URI=f"sqlite:///{folder}/mlflow.db",
    )

    def log_elsewhere(
        init: Function, writer: object, log_dir: object = None, *args: object, **kwargs: object
    ) -> None:
        kwargs.pop("logdir", None)  # tensorboardX's name for it
        init(writer, folder, *args, **kwargs)

    def disable(tracker: ModuleType) -> None:
        if hasattr(tracker, "init"):  # a folder of its logs can be imported under the same name
            patches.wrap(tracker, "init", lambda init, *args, **kw: init(*args, **kw | {"mode": "disabled"}))

    for package in ("torch.utils.tensorboard", "tensorboardX"):
        wrap_on_import(patches, f"{package}.writer:SummaryWriter", __init__=log_elsewhere)
    for package in ("wandb", "swanlab"):
        patches.on_import(package, disable)
    replace_on_import(patches, "mlflow", set_tracking_uri=nothing)
    wrap_on_import(patches, "accelerate.accelerator:Accelerator", init_trackers=_init_no_trackers)
    replace_on_import(patches, "transformers.trainer", get_reporting_integration_callbacks=lambda *_: [])


def _init_no_trackers(original: Function, accelerator: Any, *args: object, **kwargs: object) -> None:
    accelerator.log_with = []
    original(accelerator, *args, **kwargs)
