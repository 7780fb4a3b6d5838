"""Removes work without effect from Triton's interpreter, which is about half of a kernel's time."""

from dataclasses import replace

from triton.runtime import interpreter


def _patch_language_once_per_launch():
    """The interpreter replaces all of `triton.language` at each call of a device function, such as `tl.sum`."""
    patch_language = interpreter._patch_lang
    launch = interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_if_new(function):
        if function.__module__ in patched_modules:
            return None  # only the launch's own call, which is the first, uses the result
        patched_modules.add(function.__module__)
        return patch_language(function)

    def clear_and_launch(*args, **kwargs):
        patched_modules.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang = patch_if_new
    interpreter.GridExecutor.__call__ = clear_and_launch


def _cache_by_name(convert_dtype):
    """The conversion builds a table of all data types per call. Triton's pointer types are not hashable."""
    numpy_dtypes = {}

    def get_numpy_dtype(dtype):
        if dtype.name not in numpy_dtypes:
            numpy_dtypes[dtype.name] = convert_dtype(dtype)
        return numpy_dtypes[dtype.name]

    return get_numpy_dtype


def remove_overhead():
    _patch_language_once_per_launch()
    interpreter._get_np_dtype = _cache_by_name(interpreter._get_np_dtype)
    # It computes each integer operation's overflow condition for an assertion that only the debug mode evaluates.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
