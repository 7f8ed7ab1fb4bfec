"""Times this project's training, for benchmarks.training: python -m benchmarks.training_worker JOB.json"""

import itertools
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from utils.data.load import load_decodable_dataset
from utils.devices import set_thread_count, start_tensorflow
from utils.settings import build_settings
from utils.weights.checkpoint import Checkpoint

LEARNING_RATE = 1e-6  # the weights are random, and must not diverge


def time_passes(run_pass: Callable[[], float], images_per_pass: int, min_seconds: float) -> dict[str, float]:
    """Call `run_pass`, which returns its seconds of waiting for input, once to warm up and then for `min_seconds`."""
    warm_up_time = time.perf_counter()
    run_pass()
    start_time = time.perf_counter()
    input_seconds = [run_pass()]
    while time.perf_counter() - start_time < min_seconds:
        input_seconds.append(run_pass())
    return {
        "image_count": len(input_seconds) * images_per_pass,
        "seconds": time.perf_counter() - start_time,
        "input_seconds": sum(input_seconds),
        "warm_up_seconds": start_time - warm_up_time,
    }


def run_job(job: dict[str, Any], cache_directory: Path) -> dict[str, Any]:
    """Return the default plan for the `mode` "plan", else the timing of "unfrozen", "frozen" or "input"."""
    set_thread_count(job["thread_count"])
    tf = start_tensorflow()
    from utils.training.data_loader import Collator, DataLoader, compute_class_weights, prefetch
    from utils.training.distributed import DistributedContext
    from utils.training.plan import resolve_plan
    from utils.training.progress import Progress
    from utils.training.schedule import Phase
    from utils.training.state import TrainingState
    from utils.training.trainer import Trainer

    settings, mode = build_settings(job["settings"]), job["mode"]
    context = DistributedContext(tf.distribute.get_strategy())  # one device, as torchvision gets
    if mode == "plan":
        plan = resolve_plan(settings.train, settings.network, 1, context)
        return {"device": str(context), "has_gpu": context.has_gpu, "batch_size": plan.batch_size, "dtype": plan.dtype}

    dataset, config = load_decodable_dataset(settings.train), settings.network
    samples = [sample for split in dataset.splits.values() for sample in split]
    plan = resolve_plan(settings.train, config, len(samples), context)
    if mode == "input":
        collator = Collator(config, compute_class_weights(samples, len(dataset.classes)))
        loader = DataLoader(samples, plan.build_augmentation(config, frozen=False), collator, plan.batch_size)
        step_function = None
    else:
        state = TrainingState(Checkpoint(config, dataset.classes, {}), Progress(), {})
        trainer = Trainer(samples, state, plan, context, cache_directory, time.monotonic())
        phase = Phase(frozen=mode == "frozen")
        loader = trainer.build_loader(phase.frozen)
        step_function = trainer.train_step.build_function(phase, loader.collator.get_spec())

    steps = range(job["step_count"])
    with prefetch(loader.load_batches, itertools.cycle(steps)) as batches:

        def run_pass() -> float:
            input_seconds, losses = 0.0, {}
            for _ in steps:
                request_time = time.perf_counter()
                batch = next(batches)
                input_seconds += time.perf_counter() - request_time
                if step_function:
                    losses = step_function(batch, LEARNING_RATE)
            values = {name: float(loss) for name, loss in losses.items()}  # which waits for the device
            if not np.isfinite(list(values.values())).all():
                raise ArithmeticError(f"expected finite losses, got {values}")
            return input_seconds

        return time_passes(run_pass, len(steps) * plan.batch_size, job["seconds"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        print(json.dumps(run_job(json.loads(Path(sys.argv[1]).read_text()), Path(directory))))
