"""A hash of Python code, for cache keys."""

import ast
import functools
import hashlib
from pathlib import Path


@functools.cache
def compute_source_digest(*paths: Path) -> str:
    """Return the SHA-256 of the files' syntax trees.

    Line endings, comments, docstrings and imports (which the wheel's build rewrites) do not affect it.
    """

    def is_ignored(node: ast.AST) -> bool:
        is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        return is_docstring or isinstance(node, ast.Import | ast.ImportFrom)

    digest = hashlib.sha256()
    for path in paths:
        tree = ast.parse(path.read_bytes())
        for node in ast.walk(tree):
            if isinstance(body := getattr(node, "body", None), list):
                body[:] = [statement for statement in body if not is_ignored(statement)]
        digest.update(ast.dump(tree).encode())
    return digest.hexdigest()
