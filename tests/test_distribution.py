"""What a new user receives: the bundled models, the README and the wheel."""

import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import tomllib
import venv
import zipfile

import pytest
from helpers import ROOT, compute_match_rate, read_rows, run_main

from utils.weights.load import BUNDLED_MODELS

VOC_SLICE_STRIDE = 12
# All-point mAP on that slice. Keep each within 1.5 points of the model's measured value.
MIN_SLICE_MAP = {"c4": 80.4, "fpn": 87.3}
TIMEOUT = 600
MARKDOWN_PATHS = sorted([*ROOT.glob("*.md"), *ROOT.glob("*/*.md")])


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def read_commands(page):
    lines = (line for block in read_code_blocks(page, "sh") for line in block.splitlines())
    return [words for line in lines for part in line.split("&&") if (words := shlex.split(part, comments=True))]


def run_checked(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT, **options)
    assert process.returncode == 0, process.stderr
    return process


def test_both_readmes_have_the_same_commands():
    assert read_commands("README.zh-CN.md") == read_commands("README.md") != []


@pytest.mark.slow
def test_the_readme_commands_run(tmp_path):
    shutil.copytree(ROOT / "img", tmp_path / "img")
    commands = [words[1:] for words in read_commands("README.md") if words[1].endswith(".py")]  # not the installation
    assert {script for script, *_ in commands} == {
        f"{name}.py" for name in ("predict", "train", "evaluate", "visualize_anchors", "export")
    }
    assert ["predict.py"] in commands
    for script, *arguments in commands:
        if script == "train.py":  # a number of steps, because the steps in a minute depend on the machine's load
            arguments += ["--max-minutes", "15", "--epochs", "2"]
        process = run_checked(sys.executable, ROOT / script, *arguments, cwd=tmp_path)
        assert not re.search(r"WARNING|Warning|[IWE]\d{4} |oneDNN|cuda", process.stderr)
        if script == "predict.py" and not arguments:
            detections = {row["image"]: row["detections"] for row in read_rows(tmp_path / "img_out")}
            assert [item["label"] for items in detections.values() for item in items] == ["person", "cat", "person"]
            assert compute_match_rate([[20, 15, 365, 512]], [detections["img/astronaut.jpg"][0]["box"]], 0.6) == 1
    assert json.loads((tmp_path / "map_out/scores.json").read_text())["mAP"]["all_point"] > 50


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/deployment.md"])
def test_the_first_python_block_detects_the_cat(page, tmp_path):
    shutil.copytree(ROOT / "img", tmp_path / "img")
    assert "['cat']" in run_checked(sys.executable, "-c", read_code_blocks(page, "python")[0], cwd=tmp_path).stdout


@pytest.mark.parametrize("page", MARKDOWN_PATHS, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve_to_files_and_definitions(page):
    for text, target in re.findall(r"\[([^\]]*)\]\((?!http)([^)#]+)[^)]*\)", page.read_text("utf-8")):
        assert (page.parent / target).exists(), target
        if target.endswith(".py") and (match := re.fullmatch(r"`(?:\w+\.(?!py))?(\w+)`", text)):
            source = (page.parent / target).read_text("utf-8")
            assert re.search(rf"^\s*(def |class )?{match[1]}( =|[(\[:])", source, re.MULTILINE), f"{text} in {target}"


@pytest.mark.slow
@pytest.mark.parametrize("model", BUNDLED_MODELS)
def test_bundled_model_accuracy_on_a_slice_of_voc2007_test(model, reference_directory, tmp_path):
    data, slice_directory = reference_directory / "data/voc2007-dev", tmp_path / "data/test"
    slice_directory.mkdir(parents=True)
    for image_path in sorted((data / "JPEGImages").iterdir())[::VOC_SLICE_STRIDE]:
        shutil.copy(image_path, slice_directory)
        shutil.copy(data / f"Annotations/{image_path.stem}.xml", slice_directory)
    assert run_main("evaluate", "--data", tmp_path / "data", "--model", model, "--out", tmp_path / "scores") == 0
    assert json.loads((tmp_path / "scores/scores.json").read_text())["mAP"]["all_point"] >= MIN_SLICE_MAP[model]


def test_the_dev_extra_does_not_install_pytorch():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    (included_extras,) = re.findall(rf"{project['name']}\[(.*?)\]", " ".join(extras["dev"]))
    requirements = [item for name in ("dev", *included_extras.split(",")) for item in extras[name]]
    assert not [item for item in project["dependencies"] + requirements if item.startswith("torch")]


@pytest.mark.slow
def test_the_wheel_adds_one_top_level_name_and_ignores_a_users_modules(tmp_path):
    run_checked(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info" not in name}
    assert {name.split("/")[0] for name in names} == {"frcnn"}

    venv.create(tmp_path / "venv")
    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/frcnn"
    run_checked(sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", wheel)
    # This environment supplies the dependencies. Its own .pth files, which add the checkout, are not read.
    site_packages = next(tmp_path.glob("venv/lib/*/site-packages"))
    (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    working_directory = tmp_path / "project"
    working_directory.mkdir()
    for name in ("utils", "nets", "config"):
        (working_directory / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    shutil.copy(ROOT / "img/cat.jpg", working_directory)
    (working_directory / "my.toml").write_text("confidence = 0.4")
    options = {"cwd": working_directory, "env": os.environ | {"PYTHONPATH": ""}}
    run_checked(command, "predict", "cat.jpg", "--config", "my.toml", **options)
    assert read_rows(working_directory / "img_out")[0]["detections"][0]["label"] == "cat"
    program = "import frcnn; print(frcnn.__file__, frcnn.FRCNN().detect('cat.jpg').labels)"
    assert re.search(r"venv.*frcnn.*\['cat'\]", run_checked(python, "-c", program, **options).stdout)
    run_checked(command, "anchors", **options)
    assert (working_directory / "anchors.png").exists()
    assert {f"frcnn/{path.relative_to(ROOT).as_posix()}" for path in BUNDLED_MODELS.values()} <= names
