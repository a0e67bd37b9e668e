"""A version's weights in memory, laid out as the safetensors file that workers load."""

import math
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np
import torch
from torch import Tensor

from stream_rl.storage import checksum

_CODES = {"float32": "F32", "bfloat16": "BF16"}


class Snapshot:
    """One buffer, so that it is hashed, compared and written without a further copy.

    The layout depends only on names and shapes, which lets a delta address the file by position.
    """

    def __init__(self, shapes: Mapping[str, Sequence[int]], dtype: str) -> None:
        self.dtype = dtype
        kind: torch.dtype = getattr(torch, dtype)
        entries, end = {}, 0
        for name, shape in shapes.items():
            start, end = end, end + math.prod(shape) * kind.itemsize
            entries[name] = {"dtype": _CODES[dtype], "shape": list(shape), "data_offsets": [start, end]}
        header = msgspec.json.encode({"__metadata__": {"format": "pt"}, **entries})
        header += b" " * (-len(header) % 8)
        header = len(header).to_bytes(8, "little") + header

        whole = torch.empty(len(header) + end, dtype=torch.uint8)
        self.content = whole.numpy()
        self.content[: len(header)] = np.frombuffer(header, np.uint8)
        parts = whole[len(header) :].view(kind).split([math.prod(shape) for shape in shapes.values()])
        self.tensors = {name: part.view(*shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}

    def fill(self, name: str, tensor: Tensor) -> None:
        place, tensor = self.tensors[name], tensor.detach()
        place.copy_(tensor if tensor.is_cpu else tensor.to(place.dtype))  # half as much then crosses the bus

    def checksum(self) -> str:
        return checksum(self.content.data)
