"""Which devices train: one CPU, all GPUs of a machine, or the machines of TF_CONFIG."""

import json
import os
import zlib

import numpy as np
import tensorflow as tf

from nets.tracing import trace_function
from utils.devices import cpu_has_bfloat16, get_cpu_count, get_gpu_names, gpu_has_bfloat16
from utils.errors import UserError

TRAINING_TASKS = ("chief", "worker")


def count_workers(tf_config: str) -> int:
    """Return the number of training tasks in the JSON `tf_config`, which must describe one of them."""
    try:
        document = json.loads(tf_config)
        cluster, task = document["cluster"], document["task"]
        worker_count = sum(len(cluster.get(name, [])) for name in TRAINING_TASKS)
        task_type, task_index = task["type"], int(task["index"])
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"TF_CONFIG: expected JSON with a cluster and a task, got {tf_config!r}") from error
    if task_type not in TRAINING_TASKS:
        raise UserError(f"TF_CONFIG: expected a task of type chief or worker, got {task_type!r}. The chief validates")
    task_count = len(cluster.get(task_type, []))
    if not 0 <= task_index < task_count:
        raise UserError(f"TF_CONFIG: the task is {task_type} {task_index}, and the cluster lists {task_count} of them")
    return worker_count


class DistributedContext:
    """Create it before any other TensorFlow work, because several machines must connect first.

    `has_gpu` and `has_bfloat16` are the chief's on every machine, so all resolve the same automatic settings.
    """

    def __init__(self, strategy: tf.distribute.Strategy | None = None) -> None:
        tf_config = None if strategy else os.environ.get("TF_CONFIG")
        self.worker_count = count_workers(tf_config) if tf_config else 1
        if self.worker_count > 1:
            strategy = tf.distribute.MultiWorkerMirroredStrategy()
        elif strategy is None and len(get_gpu_names()) > 1:
            strategy = tf.distribute.MirroredStrategy()
        self.strategy = strategy or tf.distribute.get_strategy()
        self.replica_count = self.strategy.num_replicas_in_sync
        ids = self.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        self.local_replica_ids = [int(replica_id) for replica_id in self.strategy.experimental_local_results(ids)]
        self.is_chief = 0 in self.local_replica_ids
        self._sum_over_workers = trace_function(self._reduce_sum, tf.TensorSpec((None,), tf.float64))

        has_gpu = bool(get_gpu_names())
        has_bfloat16 = gpu_has_bfloat16() if has_gpu else cpu_has_bfloat16()
        self.has_gpu, self.has_bfloat16 = map(bool, self.broadcast_from_chief(has_gpu, has_bfloat16))

    def _reduce_sum(self, values: tf.Tensor) -> tf.Tensor:
        per_replica = self.strategy.run(lambda: values / len(self.local_replica_ids))
        return self.strategy.reduce("SUM", per_replica, axis=None)

    def broadcast_from_chief(self, *values: float) -> list[float]:
        """Return the chief's `values` on every machine, so that all take the same decisions. All must call it."""
        if self.worker_count == 1:
            return list(values)
        return self._sum_over_workers(np.array(values, np.float64) * self.is_chief).numpy().tolist()

    def is_same_on_all_workers(self, text: str) -> bool:
        """Return, on every machine, whether all of them passed the same `text`."""
        if self.worker_count == 1:
            return True
        checksum = zlib.crc32(text.encode(errors="replace"))
        differs = round(self.broadcast_from_chief(checksum)[0]) != checksum
        return not self._sum_over_workers(np.array([differs], np.float64)).numpy()[0]

    def __str__(self) -> str:
        gpu_names = get_gpu_names()
        devices = (
            f"{len(gpu_names)} GPU ({', '.join(gpu_names)})" if gpu_names else f"the CPU ({get_cpu_count()} cores)"
        )
        return devices if self.worker_count == 1 else f"{self.worker_count} machines, here {devices}"
