"""Starts TensorFlow quietly, and reports the CPU's and the GPU's capabilities."""

import ctypes
import functools
import importlib.util
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

# The libraries that TensorFlow's CUDA 12 build loads before it registers a GPU.
CUDA_LIBRARIES = (
    "libcudart.so.12",
    "libcublas.so.12",
    "libcublasLt.so.12",
    "libcufft.so.11",
    "libcusolver.so.11",
    "libcusparse.so.12",
    "libcudnn.so.9",
)
CPU_INFO_PATH = Path("/proc/cpuinfo")
MIN_BFLOAT16_COMPUTE_CAPABILITY = (8, 0)  # Ampere

_thread_count: int | None = None


def set_thread_count(count: int | None) -> None:
    """Set the result of `get_cpu_count`; None restores the default. TensorFlow reads it once, when it starts."""
    global _thread_count
    _thread_count = count


def get_cpu_count() -> int:
    """Return the count of `set_thread_count`, else OMP_NUM_THREADS, else the cores within the quota and affinity."""
    if _thread_count:
        return _thread_count
    outer_level = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outer_level.isdecimal() and int(outer_level) > 0:
        return int(outer_level)
    return _count_usable_cores()


@functools.cache
def _count_usable_cores() -> int:
    import loky  # `os.process_cpu_count` does not see a container's quota

    return loky.cpu_count()


@contextmanager
def _hide_native_stderr() -> Iterator[None]:
    """TensorFlow's C++ code prints a few lines before it reads its log level."""
    sys.stderr.flush()
    stderr, null_device = os.dup(2), os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_device, 2)
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(null_device)


@functools.cache
def start_tensorflow() -> Any:
    """Import and return TensorFlow. Call this before importing a module that imports it."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ["KERAS_BACKEND"] = "tensorflow"
    with _hide_native_stderr():
        import tensorflow as tf

        tf.config.list_physical_devices()
    tf.get_logger().setLevel("ERROR")
    with suppress(RuntimeError):  # the calling program has already run an op, so its thread pools exist
        tf.config.threading.set_intra_op_parallelism_threads(get_cpu_count())
        tf.config.threading.set_inter_op_parallelism_threads(get_cpu_count())
    return tf


def _get_gpu_details() -> list[dict[str, Any]]:
    config = start_tensorflow().config
    return [config.experimental.get_device_details(device) for device in config.get_visible_devices("GPU")]


def get_gpu_names() -> list[str]:
    """Return the name of each GPU that TensorFlow can use."""
    return [details.get("device_name", "unnamed") for details in _get_gpu_details()]


def _can_load_library(name: str) -> bool:
    try:
        ctypes.CDLL(name)
    except OSError:
        return False
    return True


def has_gpu() -> bool:
    """Whether TensorFlow can use a GPU. It is started, which takes seconds, only if a driver is installed."""
    if sys.platform == "darwin":
        from importlib.metadata import distributions

        has_driver = any(distributions(name="tensorflow-metal"))
    else:
        has_driver = os.path.exists("/dev/kfd") or _can_load_library("libcuda.so.1")
    return has_driver and bool(get_gpu_names())


def _is_cuda_library_installed(name: str) -> bool:
    """On the loader's path, or in one of NVIDIA's wheels."""
    wheels = importlib.util.find_spec("nvidia")
    directories = (wheels and wheels.submodule_search_locations) or ()
    return any(any(Path(directory).glob(f"*/lib/{name}")) for directory in directories) or _can_load_library(name)


def describe_gpu_problem() -> str | None:
    """Return why TensorFlow cannot use an installed NVIDIA driver, and the remedy.

    None if there is no driver, if the GPU works, or if CUDA_VISIBLE_DEVICES hides it.
    """
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    if sys.platform == "win32" and _can_load_library("nvcuda.dll"):
        return "An NVIDIA driver is installed, but TensorFlow has no GPU build for Windows. Run it in WSL2"
    if not _can_load_library("libcuda.so.1") or start_tensorflow().config.list_physical_devices("GPU"):
        return None
    problem, remedy = "An NVIDIA driver is installed, but TensorFlow", 'pip install "tensorflow[and-cuda]"'
    if not start_tensorflow().test.is_built_with_cuda():
        return f"{problem} was built without CUDA. Run: {remedy}"
    if missing_libraries := [name for name in CUDA_LIBRARIES if not _is_cuda_library_installed(name)]:
        return f"{problem} cannot load {', '.join(missing_libraries)}. Run: {remedy}"
    return (
        f"{problem} finds no usable GPU. Check that nvidia-smi lists one. PyTorch's wheels can overwrite cuDNN and "
        f"NCCL with those of another CUDA version; in that case run: {remedy} --force-reinstall"
    )


def gpu_has_bfloat16() -> bool:
    """Whether there is a GPU, and every GPU has bfloat16 instructions."""
    capabilities = [details.get("compute_capability") or (0, 0) for details in _get_gpu_details()]
    return bool(capabilities) and min(capabilities) >= MIN_BFLOAT16_COMPUTE_CAPABILITY


def cpu_has_bfloat16() -> bool:
    """Whether Linux reports AVX-512 BF16. Without it bfloat16 is emulated, and slower than float32."""
    if os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0" or not CPU_INFO_PATH.exists():
        return False
    return b"avx512_bf16" in CPU_INFO_PATH.read_bytes().split()


def release_memory() -> None:
    """Return freed heap memory to the system: glibc keeps it, and tensors of new shapes seldom reuse it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
