"""Which devices this machine can give to workers."""

import shutil
import subprocess
import sys
from pathlib import Path

from appliance.launcher import process


def has_nvidia_gpu() -> bool:
    """Needs no torch, since the answer decides what is installed."""
    if any(Path("/dev").glob("nvidia[0-9]*")):
        return True
    # WSL has no such device files, and elsewhere they may appear only on first use.
    program = shutil.which("nvidia-smi")
    return program is not None and process.run([program, "--list-gpus"])[1].startswith("GPU ")


def worker_devices() -> list[str]:
    """Every GPU that torch can use, which honours CUDA_VISIBLE_DEVICES, or else the CPU."""
    if not has_nvidia_gpu():
        return ["cpu"]
    # In a child, so that the launcher holds neither torch nor a CUDA context.
    count = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"
    status, output = process.run([sys.executable, "-P", "-c", count], stderr=subprocess.DEVNULL)
    if status == 0 and (gpus := int(output.split()[-1])):
        return [f"cuda:{index}" for index in range(gpus)]
    print(
        "This machine has an NVIDIA GPU that torch cannot use, so the worker runs on the CPU. "
        "Check CUDA_VISIBLE_DEVICES, and that the driver supports torch's version of CUDA."
    )
    return ["cpu"]
