"""Builds a TOSA 1.0 graph, in the JSON form of its FlatBuffers schema."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from npubuild.sim.numbers import Scaling, fixed_point
from npubuild.toolchains.lowering import Unsupported

PLAIN_NAN = {"nan_mode": "PROPAGATE"}
_TABLES = {"MATMUL": "MatMul", "ARGMAX": "ArgMax"}  # of their attributes


class Value(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: str = "INT8"


def type_of(dtype: np.dtype[Any]) -> str:
    return f"INT{8 * dtype.itemsize}"


def sums_of(value: Value) -> str:
    return "INT32" if value.type == "INT8" else "INT48"


class Builder:
    def __init__(self) -> None:
        self._block: dict[str, list[Any]] = {"operators": [], "tensors": [], "shapes": []}

    def tensor(self, shape: Sequence[int], kind: str = "INT8", **fields: object) -> Value:
        value = Value(f"t{len(self._block['tensors'])}", tuple(map(int, shape)), kind)
        self._block["tensors"].append(value._asdict() | fields)
        return value

    def add(
        self, op: str, inputs: Sequence[Value], shape: Sequence[int] | None = None, kind: str = "", **attributes: object
    ) -> Value:
        """By default the result has the broadcast shape of the inputs, and the type of the first."""
        shape = np.broadcast_shapes(*(it.shape for it in inputs)) if shape is None else shape
        return self._writing(self.tensor(shape, kind or inputs[0].type), op, inputs, attributes)

    def constant(self, values: ArrayLike, kind: str = "INT8") -> Value:
        array = np.array(values, "<i8", order="C", ndmin=1)
        data = array[..., None].view(np.uint8)[..., : int(kind[3:]) // 8].ravel().tolist()
        return self._writing(self.tensor(array.shape, kind, data=data), "CONST", [], {})

    def filled(self, value: int, like: Value) -> Value:
        return self.constant(np.full([1] * len(like.shape), value), like.type)

    def sizes(self, values: Sequence[int]) -> Value:
        name = f"s{len(self._block['shapes'])}"
        self._block["shapes"].append(
            {"name": name, "rank": len(values), "data": list(np.array(values, "<i8").tobytes())}
        )
        return self._writing(Value(name, (len(values),), "SHAPE"), "CONST_SHAPE", [], {})

    def reshape(self, value: Value, shape: Sequence[int]) -> Value:
        return value if value.shape == tuple(shape) else self.add("RESHAPE", [value, self.sizes(shape)], shape)

    def transpose(self, value: Value, order: Sequence[int]) -> Value:
        shape, moved = [value.shape[axis] for axis in order], [axis for axis in order if value.shape[axis] > 1]
        return (
            self.reshape(value, shape)
            if moved == sorted(moved)
            else self.add("TRANSPOSE", [value], shape, perms=list(order))
        )

    def crop(self, value: Value, start: Sequence[int], shape: Sequence[int]) -> Value:
        return (
            value
            if value.shape == tuple(shape)
            else self.add("SLICE", [value, self.sizes(start), self.sizes(shape)], shape)
        )

    def pad(self, value: Value, start: Sequence[int], shape: Sequence[int], fill: int) -> Value:
        sides = zip(start, value.shape, shape, strict=True)
        margins = [it for first, size, whole in sides for it in (first, whole - first - size)]
        return self.add("PAD", [value, self.sizes(margins), self.constant(fill, value.type)], shape)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        shape = [*parts[0].shape[:axis], sum(it.shape[axis] for it in parts), *parts[0].shape[axis + 1 :]]
        return self.add("CONCAT", parts, shape, axis=axis) if len(parts) > 1 else parts[0]

    def multiply(self, first: Value, second: Value, shift: int = 0) -> Value:
        return self.add("MUL", [first, second, self.constant(shift)], np.broadcast_shapes(first.shape, second.shape))

    def rescale(
        self, value: Value, multiplier: ArrayLike, shift: ArrayLike, kind: str, zeros: tuple[int, int]
    ) -> Value:
        short = value.type == "INT48"
        constants = [self.constant(multiplier, "INT16" if short else "INT32"), self.constant(shift)]
        constants += map(self.constant, zeros, (value.type, kind))
        mode = {"scale32": not short, "rounding_mode": "SINGLE_ROUND", "per_channel": np.size(multiplier) > 1}
        return self.add("RESCALE", [value, *constants], value.shape, kind, **mode)

    def widen(self, value: Value, zero: int = 0, factor: float = 1) -> Value:
        return self.rescale(value, *fixed_point(factor), "INT32", (zero, 0))

    def scaled(self, value: Value, scaling: Scaling, zero: int = 0, by: int | slice | None = None) -> Value:
        dtype, bounds = scaling.form.dtype, (int(scaling.low), int(scaling.high))
        if scaling.dropped or dtype.kind != "i":
            raise Unsupported("does not fit TOSA's sums and signed results")
        factor = (scaling.multiplier, scaling.shift) if by is None else (scaling.multiplier[by], scaling.shift[by])
        value = self.rescale(value, factor[0], factor[1], type_of(dtype), (zero, scaling.form.zero))
        if bounds == (np.iinfo(dtype).min, np.iinfo(dtype).max):
            return value
        low, high = (list(it.to_bytes(dtype.itemsize, "little", signed=True)) for it in bounds)
        return self.add("CLAMP", [value], None, "", min_val=low, max_val=high, **PLAIN_NAN)

    def document(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> dict[str, Any]:
        ports = {"inputs": [it.name for it in inputs], "outputs": [it.name for it in outputs]}
        return {
            "version": {"_major": 1, "_minor": 0, "_patch": 0, "_draft": False},
            "regions": [{"name": "main", "blocks": [{"name": "main"} | self._block | ports]}],
        }

    def _writing(self, result: Value, op: str, inputs: Sequence[Value], attributes: dict[str, object]) -> Value:
        table = _TABLES.get(op) or "".join(map(str.capitalize, op.split("_")))
        described = {"op": op, "attribute_type": f"{table}Attribute", "attribute": attributes}
        self._block["operators"].append(described | {"inputs": [it.name for it in inputs], "outputs": [result.name]})
        return result
