"""Builds the wheel: the checkout's top level moves under one name, `frcnn`, and its imports move with it."""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

MODULES = ("cli", "config", "evaluate", "export", "frcnn", "predict", "train", "visualize_anchors")
PACKAGES = ("nets", "utils")
_OURS = "|".join(name for name in (*MODULES, *PACKAGES) if name != "frcnn")


def nested(source: str) -> str:
    source = re.sub(rf"^(\s*from )((?:{_OURS})[. ])", r"\1frcnn.\2", source, flags=re.MULTILINE)
    return re.sub(rf"^(\s*)import ({_OURS})$", r"\1from frcnn import \2", source, flags=re.MULTILINE)


class NestUnderFrcnn(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.staging, root = Path(tempfile.mkdtemp()), Path(self.root)
        if version == "editable":  # that install runs the checkout as it is
            return
        sources = [root / f"{name}.py" for name in MODULES]
        sources += [path for name in PACKAGES for path in (root / name).rglob("*.py")]
        for path in sources:
            target = self.staging / ("__init__.py" if path == root / "frcnn.py" else path.relative_to(root))
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_text(nested(path.read_text("utf-8")), "utf-8")
        for name in self.config["data"]:
            build_data["force_include"][str(root / name)] = f"frcnn/{name}"
        build_data["force_include"][str(self.staging)] = "frcnn"
        self.metadata.core.scripts["frcnn"] = "frcnn.cli:main"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        shutil.rmtree(self.staging)
