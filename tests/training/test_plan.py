import pytest
from helpers import build_fake_context, build_plan

from nets.builders.base import BACKBONE_GROUPS, ParameterGroup
from utils.settings import create_config


def test_gpu_defaults():
    cpu_plan = build_plan(max_minutes=10, optimizer="adam")
    gpu_plan = build_plan(context=build_fake_context(has_gpu=True, has_bfloat16=True), max_minutes=10)
    assert gpu_plan.batch_size > cpu_plan.batch_size and gpu_plan.learning_rate > cpu_plan.learning_rate
    assert (gpu_plan.dtype, cpu_plan.dtype) == ("bfloat16", "float32")
    assert gpu_plan.unfreeze_at < 0.5 and ParameterGroup.BACKBONE in gpu_plan.learning_rate_multipliers
    assert not gpu_plan.int8_features and cpu_plan.int8_features
    assert gpu_plan.rpn_epochs == gpu_plan.coarse_until == 0
    frozen, unfrozen = (gpu_plan.build_augmentation(create_config("c4"), frozen) for frozen in (True, False))
    assert unfrozen.mosaic > 0 and unfrozen.scale_jitter >= frozen.scale_jitter
    assert build_plan(context=build_fake_context(has_gpu=True)).dtype == "float32"


def test_batch_size_is_a_multiple_of_the_replica_count():
    one_gpu, three_gpus = build_fake_context(has_gpu=True), build_fake_context(has_gpu=True, replica_count=3)
    assert build_plan(context=three_gpus).batch_size == 3 * build_plan(context=one_gpu).batch_size
    assert build_plan(context=three_gpus, batch_size=4).batch_size == 6


@pytest.mark.parametrize("has_gpu", [False, True])
def test_explicit_settings_are_kept(has_gpu):
    values = {"batch_size": 5, "learning_rate": 0.5, "rpn_epochs": 1.5, "coarse_until": 0.1, "unfreeze_at": 0.7}
    values |= {"cached_views": 3, "int8_features": has_gpu}
    context = build_fake_context(has_gpu, has_bfloat16=True)
    plan = build_plan(context=context, mixed_precision=False, mosaic=0.0, scale_jitter=0.0, **values)
    assert {name: getattr(plan, name) for name in values} == values and plan.dtype == "float32"
    assert {name: getattr(plan.settings, name) for name in values} == values
    augmentation = plan.build_augmentation(create_config("c4"), frozen=False)
    assert augmentation.mosaic == augmentation.scale_jitter == 0


def test_cpu_unfreezes_only_with_enough_time():
    assert build_plan(max_minutes=2).unfreeze_at == 1
    assert BACKBONE_GROUPS.isdisjoint(build_plan(max_minutes=2).learning_rate_multipliers)
    assert build_plan(max_minutes=600).unfreeze_at < 1 and build_plan().unfreeze_at < 1


def test_every_group_trains_except_a_pretrained_stem():
    plan = build_plan(backbone="random")
    assert set(plan.learning_rate_multipliers) == set(ParameterGroup) and plan.unfreeze_at == plan.rpn_epochs == 0
    assert set(ParameterGroup) - set(build_plan(unfreeze_at=0).learning_rate_multipliers) == {ParameterGroup.STEM}


@pytest.mark.parametrize("architecture", ["fpn", "vgg16"])
def test_dense_roi_heads_never_pool_coarse_crops(architecture):
    assert not build_plan(create_config(architecture), coarse_until=0.5).coarse_pooling


@pytest.mark.parametrize(("batch_size", "expected"), [(4, False), (8, True)])
def test_soap_preconditions_stage_5_only_at_large_batches(batch_size, expected):
    groups = build_plan(batch_size=batch_size, unfreeze_at=0.5).preconditioned_groups
    assert (ParameterGroup.ROI_BACKBONE in groups) == expected
    assert ParameterGroup.RPN in groups and ParameterGroup.BACKBONE not in groups


def test_default_optimizer_is_soap_only_on_a_cpu_without_frozen_classes():
    assert build_plan().optimizer == "soap"
    assert build_plan(context=build_fake_context(has_gpu=True)).optimizer == "adam"
    assert build_plan(frozen_class_ids=(0,)).optimizer == "adam"
