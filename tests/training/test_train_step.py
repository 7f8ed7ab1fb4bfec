import numpy as np
from helpers import build_loader, build_plan, build_random_checkpoint

from utils.training.distributed import DistributedContext
from utils.training.schedule import Phase
from utils.training.train_step import TrainStep


def test_node_count_does_not_depend_on_the_batch_size(dataset):
    checkpoint = build_random_checkpoint(dataset.classes, architecture="vgg16", base_filters=1)

    def count_nodes(batch_size):
        train_step = TrainStep(checkpoint, build_plan(checkpoint.config, batch_size=batch_size), DistributedContext())
        loader = build_loader(dataset.splits["train"], checkpoint, batch_size)
        step_function = train_step.build_function(Phase(frozen=False), loader.collator.get_spec())
        graph_def = step_function.get_concrete_function().graph.as_graph_def()
        return len(graph_def.node) + sum(len(function.node_def) for function in graph_def.library.function)

    assert count_nodes(1) == count_nodes(7)  # from 8 on, SOAP preconditions more layers
    assert count_nodes(8) == count_nodes(16)


def test_frozen_classes_keep_their_weights_bit_for_bit(dataset):
    checkpoint = build_random_checkpoint((*dataset.classes, "dog"), architecture="vgg16", base_filters=1)
    plan = build_plan(checkpoint.config, frozen_class_ids=(3,), weight_decay=0.1, unfreeze_at=0)
    train_step = TrainStep(checkpoint, plan, DistributedContext())
    loader = build_loader(dataset.splits["train"], checkpoint)
    step_function = train_step.build_function(Phase(frozen=True), loader.collator.get_spec())
    for step in range(4):
        step_function(loader.load_batches(step), 1e-2)

    changed_columns = {
        name: np.unique(np.nonzero(values != checkpoint.weights[name])[-1]).tolist()
        for name, values in train_step.get_weights().items()
    }
    assert {name: columns for name, columns in changed_columns.items() if columns} == {
        "dense_class_5/kernel": [0, 1, 2],
        "dense_class_5/bias": [0, 1, 2],
        "dense_regress_5/kernel": list(range(12)),
        "dense_regress_5/bias": list(range(12)),
    }
