"""The everyday part of `torch.linalg`, on matrices or batches of them.

Factorisations are NumPy's, in float64, and have gradients. Norms and products are composed from tensors.
"""

from budwood import exports
from budwood.linalg.factorizations import (
    cholesky as cholesky,
    eigh as eigh,
    eigvalsh as eigvalsh,
    qr as qr,
    svd as svd,
    svdvals as svdvals,
)
from budwood.linalg.lapack import LinAlgError as LinAlgError
from budwood.linalg.norms import (
    cond as cond,
    matrix_norm as matrix_norm,
    norm as norm,
    vector_norm as vector_norm,
)
from budwood.linalg.products import cross as cross, matrix_power as matrix_power, multi_dot as multi_dot
from budwood.linalg.solvers import (
    det as det,
    inv as inv,
    lstsq as lstsq,
    matrix_rank as matrix_rank,
    pinv as pinv,
    slogdet as slogdet,
    solve as solve,
    solve_triangular as solve_triangular,
)
from budwood.tensors import matmul as matmul

exports.publish(globals())
