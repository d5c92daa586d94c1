"""SVD, anchor and cache: tensors in, tensors out, no PEFT."""

from .arithmetic import get_working_dtype, use_full_precision
from .decompose import Matrix
from .frozen import Basis, BasisRecord, check_fit, create_bases, restore_bases
from .svd import Triplets

__all__ = [
    "Basis",
    "Matrix",
    "BasisRecord",
    "Triplets",
    "check_fit",
    "create_bases",
    "use_full_precision",
    "restore_bases",
    "get_working_dtype",
]
