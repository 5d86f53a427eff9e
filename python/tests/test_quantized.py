"""Weights of 8 and 4 bits, as PyTorch and torchao use them."""

import pytest
import torch
from support import assert_close
from torch import nn

import opdock


@pytest.mark.parametrize(("rows", "group"), [(1, 32), (7, 128)])
def test_int4_weights_match_the_cpus(driver, rows, group):
    codes = torch.randint(16, (48, 256), dtype=torch.int32)
    x, affine = torch.randn(rows, 256), torch.randn(256 // group, 48, 2) / 8
    packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
    expected = torch._weight_int4pack_mm_for_cpu(x, packed, group, affine)
    pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(driver, torch.uint8)
    packed = torch._convert_weight_to_int4pack(pairs, 2)
    product = torch._weight_int4pack_mm(x.to(driver), packed, group, affine.to(driver))
    assert_close(product, expected, 1e-4)


@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.03), (4, 0.3)])
def test_torchaos_weight_only_models_reach_the_kernels(device, bits, tolerance):
    ao = pytest.importorskip("torchao.quantization")
    opdock.torch.adapt_libraries()
    model = nn.Sequential(nn.Linear(128, 40)).to(device, torch.bfloat16)
    x = torch.randn(2, 3, 128).to(device, torch.bfloat16)
    expected = model(x).detach().cpu()
    tiled = ao.Int4WeightOnlyConfig(group_size=32, int4_packing_format="tile_packed_to_4d")
    ao.quantize_(model, ao.Int8WeightOnlyConfig() if bits == 8 else tiled)
    with opdock.strict():
        assert_close(model(x).detach(), expected, tolerance)
    assert f"_weight_int{bits}pack_mm" in opdock.stats()
