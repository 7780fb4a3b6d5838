"""Runs ops on meta tensors once per signature. Most meta kernels are Python code, and a network repeats its shapes."""

import torch

META = torch.device("meta")


def _get_layout(tensor):
    return tensor.shape, tensor.stride(), tensor.dtype


def _get_key(value):
    if isinstance(value, torch.Tensor):
        return *_get_layout(value), value.is_meta
    if isinstance(value, list | tuple):
        return tuple(map(_get_key, value))
    return type(value), value  # 1, 1.0 and True are equal, but promote differently


def _allocate(shape, stride, dtype):
    return torch.empty_strided(shape, stride, dtype=dtype, device=META)


def _is_new_allocation(result, operands):
    """Return whether `_allocate` reproduces `result`, including the size of its storage."""
    if not isinstance(result, torch.Tensor) or not result.is_meta:
        return False
    storage = result.untyped_storage()
    if any(storage._cdata == operand.untyped_storage()._cdata for operand in operands):
        return False
    return storage.nbytes() == _allocate(*_get_layout(result)).untyped_storage().nbytes()


def _create_replay(op, args, result, operands):
    """Return a function of the arguments that gives an equivalent of `result`, or None if the op must run again."""
    if op._schema.is_mutable:
        if torch.Tag.inplace_view in op.tags or "out" in op._overloadname:  # these may change an operand's layout
            return None
        if result is None:
            return lambda _: None
        return (lambda arguments: arguments[0]) if result is args[0] else None
    is_tuple = isinstance(result, tuple)
    results = result if is_tuple else [result]
    if not all(_is_new_allocation(part, operands) for part in results):
        return None
    layouts = list(map(_get_layout, results))
    return lambda _: tuple(_allocate(*layout) for layout in layouts) if is_tuple else _allocate(*layouts[0])


class MetaCache:
    def __init__(self):
        self._replays = {}

    def run(self, op, args, kwargs, operands):
        """Return `op(*args, **kwargs)`. `operands` lists the tensors among the arguments."""
        if op.is_view:
            return op(*args, **kwargs)
        key = op, _get_key(args), _get_key(list(kwargs.items()))
        if replay := self._replays.get(key):
            return replay(args)
        result = op(*args, **kwargs)
        self._replays[key] = _create_replay(op, args, result, operands)
        return result
