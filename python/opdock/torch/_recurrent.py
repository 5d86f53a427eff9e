"""Runs LSTMs and GRUs by PyTorch's decompositions, which autograd differentiates in both modes.

PyTorch's C++ would ask the device for fused cells, which have no forward-mode derivative.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table, decompositions
from torch._ops import OpOverload

from ._dispatch import Function, aten, map_tensors, register, tensors


def _by_layers(op: OpOverload, /, sequence: Tensor, *args: Any) -> Any:
    """Decomposes one layer at a time, since the decomposition omits the dropout between layers."""
    packed = op in (aten.lstm.data, aten.gru.data)
    batch_sizes = args[:packed]
    states, weights, biased, layers, dropout, train, both_ways, *batch_first = args[packed:]
    options = (biased, 1, 0.0, train, both_ways, *batch_first)
    directions, count, finals = 1 + both_ways, len(weights) // layers, []
    for layer in range(layers):
        if layer > 0:
            sequence = torch.dropout(sequence, dropout, train)
        rows = partial(torch.narrow, dim=0, start=layer * directions, length=directions)
        own = map_tensors(rows, states), weights[layer * count : (layer + 1) * count]
        sequence, *final = decomposition_table[op](sequence, *batch_sizes, *own, *options)
        finals.append(final)
    return sequence, *map(torch.cat, zip(*finals, strict=True))


def _cell(op: OpOverload, /, batch: Tensor, states: Any, *weights: Tensor | None) -> Any:
    """One step of the decomposition of a whole layer."""
    w_ih, w_hh, b_ih, b_hh = (*weights, None, None)[:4]
    if any(len(state) != len(batch) for state in tensors(states)):
        raise RuntimeError(f"{op}: the input and the hidden state differ in their batch size")
    if op is aten.gru_cell.default:
        gru: Function = decompositions.gru_cell_data
        return gru(batch, states, ih_weight=w_ih, ih_bias=b_ih, hh_weight=w_hh, hh_bias=b_hh)
    lstm: Function = decompositions.lstm_cell
    return lstm(aten.linear(batch, w_ih, b_ih), *states, w_hh, b_hh, hr_weight=None, chunk_dim=1)


def install() -> None:
    layers = (aten.lstm.input, aten.lstm.data, aten.gru.input, aten.gru.data)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        for op in layers:
            register(op, partial(_by_layers, op), key)
        for op in (aten.lstm_cell.default, aten.gru_cell.default):
            register(op, partial(_cell, op), key)
