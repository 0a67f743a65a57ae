"""Checks the GPU and its kernels' compilers, in child processes because a check may crash."""

import os
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata

from appliance.install import ADD_ENGINE, has_engine
from appliance.launcher import process
from appliance.launcher.finding import Finding
from appliance.launcher.nvidia import gpus_are_hidden, has_nvidia_gpu
from appliance.launcher.preflight import check_installed_torch

_FLASHINFER = "from flashinfer import BatchPrefillWithPagedKVCacheWrapper"


def check_gpu() -> Iterator[Finding]:
    if not has_engine():
        fact = "The engine is not installed, so this machine can run only web and beat"
        yield Finding("skip", "GPU", fact, ADD_ENGINE)
        yield Finding("skip", "FlashInfer", "Only workers use it")
    elif gpus_are_hidden():
        yield Finding("skip", "GPU", "CUDA_VISIBLE_DEVICES hides any, so a worker runs on the CPU")
        yield Finding("skip", "FlashInfer", "Only a GPU uses it")
    elif not has_nvidia_gpu():
        fix = "For more than small models, install an NVIDIA driver; in a container, pass the GPU."
        yield Finding("warn", "GPU", "None found, so a worker here runs on the CPU", fix)
        yield Finding("skip", "FlashInfer", "Only a GPU uses it")
    else:
        yield from check_installed_torch().findings
        yield _check_flashinfer()


def _check_flashinfer() -> Finding:
    cost = "so attention uses only Maskfall's own kernels"
    try:
        version = metadata.version("flashinfer-python")
    except metadata.PackageNotFoundError:
        fix = "Install Maskfall with the extra `gpu`."
        return Finding("warn", "FlashInfer", f"Not installed, {cost}", fix)
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    places = (
        f"{home}/bin" if home else os.pathsep.join([*os.get_exec_path(), "/usr/local/cuda/bin"])
    )
    if not (nvcc := shutil.which("nvcc", path=places)):
        fix = "Install the CUDA toolkit of torch's version, and set CUDA_HOME to its folder."
        return Finding("warn", "FlashInfer", f"No nvcc to compile it, {cost}", fix)
    works, said = _python(_FLASHINFER)
    if not works:
        fix = "Install Maskfall again with the extra `gpu`."
        return Finding("warn", "FlashInfer", f"Cannot be imported ({said}), {cost}", fix)
    return Finding("ok", "FlashInfer", f"{version}, compiled on first use by {nvcc}")


def _python(code: str) -> tuple[bool, str]:
    """Runs Python code in a child. Returns whether it succeeded, and its last line of output."""
    environment = {"FLASHINFER_USE_CUDA_NORM": "1", **os.environ}
    status, output = process.run([sys.executable, "-P", "-c", code], env=environment)
    return status == 0, (output.strip().splitlines() or [process.describe_exit(status)])[-1]
