"""FP8 casts and scale recipes, simulated in a model or in attention, and a quantizer's check."""

from explore.topics.fp8.arguments import Tensors
from explore.topics.fp8.casts import dequantize, fake_quantize, quantize
from explore.topics.fp8.checks import check_products, flash3_table
from explore.topics.fp8.formats import RECIPES
from explore.topics.fp8.hub import ModelUnavailable, capture
from explore.topics.fp8.kernel.simulation import attention
from explore.topics.fp8.loaders import load
from explore.topics.fp8.model.ranking import rank_model
from explore.topics.fp8.quantizer.diagnosis import diagnose
from explore.topics.fp8.ranking import rank
from explore.topics.fp8.scaling import SCALINGS, Delayed, Scaling, scale_for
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
    "diagnose",
    "fake_quantize",
    "flash3_table",
    "generate",
    "load",
    "matmul_nt",
    "pad",
    "quantize",
    "rank",
    "rank_model",
    "scale_for",
    "seqlens2mask",
    "unpad",
]
