"""FP8 casts, scale recipes, and a simulated FP8 attention kernel to try them in."""

from explore.topics.fp8.casts import dequantize, fake_quantize, quantize
from explore.topics.fp8.checks import check_products
from explore.topics.fp8.flash3 import flash3_table
from explore.topics.fp8.formats import RECIPES
from explore.topics.fp8.hub import ModelUnavailable, capture
from explore.topics.fp8.kernel.simulation import attention
from explore.topics.fp8.loaders import load
from explore.topics.fp8.ranking import rank
from explore.topics.fp8.scaling import SCALINGS, Delayed, Scaling, scale_for
from explore.topics.fp8.tensors import Tensors
from explore.topics.fp8.trtllm import (
    bmm_nt,
    check_results,
    generate,
    matmul_nt,
    pad,
    seqlens2mask,
    unpad,
)

__all__ = [
    "RECIPES",
    "SCALINGS",
    "Delayed",
    "ModelUnavailable",
    "Scaling",
    "Tensors",
    "attention",
    "bmm_nt",
    "capture",
    "check_products",
    "check_results",
    "dequantize",
    "fake_quantize",
    "flash3_table",
    "generate",
    "load",
    "matmul_nt",
    "pad",
    "quantize",
    "rank",
    "scale_for",
    "seqlens2mask",
    "unpad",
]
