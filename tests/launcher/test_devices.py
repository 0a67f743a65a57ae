from appliance.launcher.devices import worker_devices


def test_a_gpu_that_torch_cannot_use_is_reported_and_the_cpu_taken(unusable_gpu, capsys):
    assert worker_devices() == ["cpu"]
    assert "Check CUDA_VISIBLE_DEVICES" in capsys.readouterr().out
