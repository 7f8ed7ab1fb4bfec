import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from helpers import ROOT, build_random_checkpoint, run_main

from nets.architecture import ARCHITECTURES
from utils.training.distributed import count_workers
from utils.weights.checkpoint import write_checkpoint

TIMEOUT = 600  # seconds


def format_tf_config(cluster, task_type, index):
    return json.dumps({"cluster": cluster, "task": {"type": task_type, "index": index}})


def test_only_training_tasks_count_as_workers():
    cluster = {"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2", "127.0.0.1:3"], "evaluator": ["127.0.0.1:4"]}
    assert count_workers(format_tf_config(cluster, "worker", 1)) == 3


@pytest.mark.parametrize(
    ("tf_config", "message"),
    [
        (format_tf_config({"evaluator": ["127.0.0.1:1"]}, "evaluator", 0), "chief or worker, got 'evaluator'"),
        (format_tf_config({}, "worker", 0), "the cluster lists 0 of them"),
        (format_tf_config({"worker": ["127.0.0.1:1"]}, "worker", 1), "worker 1, and the cluster lists 1"),
        ("{worker: 0}", "expected JSON"),
    ],
)
def test_invalid_tf_config_is_a_clear_error(synthetic_dataset, tmp_path, monkeypatch, capsys, tf_config, message):
    monkeypatch.setenv("TF_CONFIG", tf_config)
    assert run_main("train", "--data", synthetic_dataset, "--out", tmp_path / "run") == 1
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_two_devices_give_the_update_of_one(synthetic_dataset, architecture):
    optimizer = "adam" if architecture == "vgg16" else "sgd"  # Adam would hide a gradient of the wrong scale
    command = [sys.executable, ROOT / "tests/two_devices.py", synthetic_dataset, architecture, optimizer]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
def test_two_workers_end_with_equal_weights_and_only_the_chief_writes(synthetic_dataset, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        addresses = [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]
    checkpoint = build_random_checkpoint(architecture="fpn")
    write_checkpoint(checkpoint, tmp_path / "initial.h5")
    command = [sys.executable, ROOT / "tests/deterministic_train.py", "--data", synthetic_dataset]
    command += ["--model", tmp_path / "initial.h5", "--epochs", "3", "--rpn-epochs", "0", "--coarse-until", "0"]
    processes = []
    try:
        for index in range(2):
            environment = os.environ | {
                "TF_CONFIG": format_tf_config({"worker": addresses}, "worker", index),
                "FINAL_WEIGHTS": str(tmp_path / f"{index}.npz"),
            }
            processes.append(subprocess.Popen([*command, "--out", tmp_path / f"run{index}"], env=environment))
        assert [process.wait(TIMEOUT) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    chief_weights, worker_weights = (dict(np.load(tmp_path / f"{index}.npz")) for index in range(2))
    np.testing.assert_equal(worker_weights, chief_weights)
    assert not np.array_equal(chief_weights["rpn_conv1/kernel"], checkpoint.weights["rpn_conv1/kernel"])
    assert (tmp_path / "run0/best.h5").exists() and not (tmp_path / "run1").exists()
