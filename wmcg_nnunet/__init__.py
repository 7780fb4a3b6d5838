"""WMCG layers and networks for PyTorch, and their trainers for nnU-Net v2."""

# Every Python start-up imports this module (see integration/import_hook.py), so it has no top-level import.
# `__init__.pyi` lists the exports, and each one is imported on first use.
_modules_by_export: dict[str, str] = {}


def _read_exports() -> dict[str, str]:
    """Return the defining module of each name that `__init__.pyi` imports."""
    if not _modules_by_export:
        import ast
        from pathlib import Path

        stub = ast.parse(Path(__file__).with_name("__init__.pyi").read_bytes())
        imports = [node for node in stub.body if isinstance(node, ast.ImportFrom)]
        _modules_by_export.update({alias.name: node.module for node in imports for alias in node.names})
    return _modules_by_export


def __getattr__(name: str) -> object:
    from importlib import import_module

    if name == "__version__":
        return import_module("importlib.metadata").version("wmcg-nnunet")
    exports = _read_exports()
    if name == "__all__":
        return sorted(exports)
    if name not in exports:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(exports[name]), name)


def __dir__() -> list[str]:
    return sorted(_read_exports())
