import loky
import pytest

from frcnn import FRCNN
from utils import devices


def test_thread_count_precedence(tiny_model, monkeypatch):
    monkeypatch.setattr(devices, "_thread_count", None)
    for value, expected in (("", loky.cpu_count()), ("0", loky.cpu_count()), ("5", 5), ("3,2", 3)):
        monkeypatch.setenv("OMP_NUM_THREADS", value)
        assert devices.get_cpu_count() == expected
    assert "(1 thread)" in str(FRCNN(tiny_model, threads=1, engine="onnx").engine())
    devices.set_thread_count(None)
    assert devices.get_cpu_count() == 3


def test_describe_gpu_problem(monkeypatch):
    tf = devices.start_tensorflow()
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: [])
    monkeypatch.setattr(tf.test, "is_built_with_cuda", lambda: True)
    monkeypatch.setattr(devices, "_can_load_library", lambda name: False)
    assert devices.describe_gpu_problem() is None
    monkeypatch.setattr(devices, "_can_load_library", lambda name: name == "libcuda.so.1")
    monkeypatch.setattr(devices, "_is_cuda_library_installed", lambda name: "cudnn" not in name)
    assert 'cannot load libcudnn.so.9. Run: pip install "tensorflow[and-cuda]"' in devices.describe_gpu_problem()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert devices.describe_gpu_problem() is None


@pytest.mark.parametrize(("capabilities", "expected"), [([], False), ([(9, 0)], True), ([(8, 6), (7, 5)], False)])
def test_gpu_has_bfloat16(monkeypatch, capabilities, expected):
    monkeypatch.setattr(devices, "_get_gpu_details", lambda: [{"compute_capability": value} for value in capabilities])
    assert devices.gpu_has_bfloat16() is expected


@pytest.mark.parametrize(("flags", "expected"), [("avx2 avx512f", False), ("avx2 avx512_bf16 fsrm", True)])
def test_cpu_has_bfloat16(monkeypatch, tmp_path, flags, expected):
    (tmp_path / "cpuinfo").write_text(f"flags\t: {flags}\n")
    monkeypatch.delenv("TF_ENABLE_ONEDNN_OPTS", raising=False)
    monkeypatch.setattr(devices, "CPU_INFO_PATH", tmp_path / "cpuinfo")
    assert devices.cpu_has_bfloat16() is expected
