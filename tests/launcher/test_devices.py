import os

from appliance.launcher.devices import worker_devices


def test_a_gpu_that_torch_cannot_use_is_reported_and_the_cpu_taken(tmp_path, monkeypatch, capsys):
    program = tmp_path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho 'GPU 0: NVIDIA H100'\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert worker_devices() == ["cpu"]
    assert "Check CUDA_VISIBLE_DEVICES" in capsys.readouterr().out
