"""What each tensor operation does to the autograd graph and to storage.

A name stands for the method, and for the function in each of OPERATION_PACKAGES that has it. An operation
that is not listed is treated as unknown. The tests run every row, and say why each other one is left out.
"""

from __future__ import annotations

import re
from enum import Enum, auto

from torchmemlint.knowledge.library import words


class Effect(Enum):
    KEEPS = auto()  # a new tensor that carries the graph on
    REDUCES = auto()  # the same, but smaller
    LOSS = auto()  # the same, from a prediction and a target
    JOINS = auto()  # the same, from a sequence of tensors
    VIEWS = auto()  # shares graph and storage
    CONVERTS = auto()  # carries the graph on, and may be the very same tensor
    RANKS = auto()  # values with a graph and indices without
    DETACHES = auto()  # shares storage but not the graph
    CUTS = auto()  # a new tensor with no graph
    EXTRACTS = auto()  # a Python value


def _rows(effect: Effect, names: str) -> dict[str, Effect]:
    return dict.fromkeys(names.split(), effect)


# Methods that are common on tensors and rare on anything else, so that their receiver is taken for one.
TELLING_METHODS: dict[str, Effect] = {
    **_rows(
        Effect.KEEPS,
        """abs absolute acos add addbmm addcdiv addcmul addmm addmv addr asin atan atan2 baddbmm bmm ceil
        clamp clamp_max clamp_min clip clone cos cosh cross cumprod cumsum diag diag_embed diagonal_scatter
        div divide dot erf exp expm1 flip floor fmod gather index_add index_copy index_fill index_put
        index_reduce index_select inverse lerp log log10 log1p log2 log_softmax logaddexp logcumsumexp logit
        masked_fill masked_scatter masked_select matmul matrix_exp matrix_power maximum minimum mm mul
        multiply mv nan_to_num narrow_copy neg outer pow reciprocal relu remainder repeat repeat_interleave
        roll round rsqrt scatter scatter_add scatter_reduce select_scatter sigmoid sign sin sinh
        slice_scatter softmax sqrt square sub subtract take_along_dim tan tanh tile tril triu true_divide
        where""",
    ),
    **_rows(
        Effect.REDUCES,
        """amax amin aminmax dist logdet logsumexp mean nanmean nansum norm prod std sum sum_to_size trace
        var""",
    ),
    **_rows(
        Effect.VIEWS,
        """as_strided broadcast_to chunk diagonal expand expand_as flatten moveaxis movedim narrow permute
        ravel reshape reshape_as select split split_with_sizes squeeze swapaxes swapdims t tensor_split
        transpose unbind unflatten unsqueeze view view_as""",
    ),
    **_rows(Effect.CONVERTS, "bfloat16 contiguous cpu double float half to type type_as"),
    **_rows(Effect.RANKS, "kthvalue max median min mode nanmedian sort topk"),
    **_rows(Effect.DETACHES, "detach"),
    **_rows(
        Effect.CUTS,
        """all any argmax argmin argsort bool byte count_nonzero eq ge gt int isclose isfinite isinf isnan
        le logical_and logical_not logical_or logical_xor long lt multinomial ne new_empty new_empty_strided
        new_full new_ones new_tensor new_zeros nonzero short""",
    ),
    **_rows(
        Effect.EXTRACTS,
        """allclose data_ptr dim element_size equal is_contiguous is_floating_point is_pinned item
        ndimension nelement numel size storage_offset stride tolist""",
    ),
}
# With those, the functions that are no methods, and the methods that count only on a known tensor.
OPERATIONS: dict[str, Effect] = {
    **TELLING_METHODS,
    **_rows(
        Effect.KEEPS,
        """acosh adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
        adaptive_max_pool2d adaptive_max_pool3d affine_grid alpha_dropout angle arccos arccosh arcsin
        arcsinh arctan arctan2 arctanh as_strided_scatter asinh atanh avg_pool1d avg_pool2d avg_pool3d
        batch_norm bernoulli bilinear block_diag cdist celu chain_matmul channel_shuffle cholesky
        cholesky_inverse cholesky_solve combinations complex conv1d conv2d conv3d conv_transpose1d
        conv_transpose2d conv_transpose3d copysign corrcoef cosine_similarity cov cumulative_trapezoid
        deg2rad diagflat diff digamma dropout dropout1d dropout2d dropout3d eig eigh eigvals eigvalsh einsum
        elu embedding embedding_bag entr erfc erfcx erfinv exp2 expit feature_alpha_dropout fft fft2 fftn
        fftshift fix fliplr flipud float_power floor_divide fmax fmin fold frac fractional_max_pool2d
        fractional_max_pool3d gammainc gammaincc gammaln gelu geqrf ger glu gradient grid_sample group_norm
        gumbel_softmax hardshrink hardsigmoid hardswish hardtanh heaviside hfft hfft2 hfftn
        householder_product hypot i0 i0e i1 i1e ifft ifft2 ifftn ifftshift igamma igammac ihfft ihfft2
        ihfftn inner instance_norm interpolate inv irfft irfft2 irfftn istft kron layer_norm ldexp
        leaky_relu lgamma linear lobpcg local_response_norm log_ndtr logaddexp2 logsigmoid lp_pool1d
        lp_pool2d lp_pool3d lu_solve max_pool1d max_pool2d max_pool3d max_unpool1d max_unpool2d max_unpool3d
        mish msort multi_dot multigammaln mvlgamma native_channel_shuffle ndtr ndtri negative nextafter
        normal normalize orgqr ormqr pad pad_sequence pairwise_distance pca_lowrank pdist pinv pinverse
        pixel_shuffle pixel_unshuffle poisson polar polygamma prelu psi put qr rad2deg relu6 renorm rfft
        rfft2 rfftn rms_norm rot90 rrelu scaled_dot_product_attention selu sgn silu sinc softmin softplus
        softshrink softsign solve solve_triangular stft svd svd_lowrank svdvals take tanhshrink tensordot
        tensorinv tensorsolve threshold triangular_solve trunc upsample upsample_bilinear upsample_nearest
        vander xlog1py xlogy zeta""",
    ),
    **_rows(
        Effect.REDUCES,
        """det matrix_norm nanquantile quantile slogdet std_mean trapezoid trapz var_mean vdot vecdot
        vector_norm""",
    ),
    **_rows(
        Effect.LOSS,
        """binary_cross_entropy binary_cross_entropy_with_logits cosine_embedding_loss cross_entropy
        ctc_loss gaussian_nll_loss hinge_embedding_loss huber_loss kl_div l1_loss linear_cross_entropy
        margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss multilabel_soft_margin_loss
        nll_loss poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
        triplet_margin_with_distance_loss""",
    ),
    **_rows(Effect.JOINS, "cat column_stack concat concatenate dstack hstack row_stack stack vstack"),
    **_rows(Effect.VIEWS, "adjoint dsplit hsplit imag view_as_complex view_as_real vsplit"),
    **_rows(
        Effect.CONVERTS,
        """as_tensor cdouble cfloat chalf conj conj_physical positive real resolve_conj resolve_neg
        to_dense""",
    ),
    **_rows(
        Effect.RANKS,
        """adaptive_max_pool1d_with_indices adaptive_max_pool2d_with_indices
        adaptive_max_pool3d_with_indices cummax cummin fractional_max_pool2d_with_indices
        fractional_max_pool3d_with_indices max_pool1d_with_indices max_pool2d_with_indices
        max_pool3d_with_indices""",
    ),
    **_rows(
        Effect.CUTS,
        """argwhere bincount bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift
        bitwise_xor bucketize char empty_like full_like gcd greater greater_equal histc isin isneginf
        isposinf isreal lcm less less_equal matrix_rank not_equal one_hot ones_like rand_like randint_like
        randn_like searchsorted signbit tensor unravel_index zeros_like""",
    ),
    **_rows(
        Effect.EXTRACTS,
        """get_device is_complex is_conj is_inference is_neg is_nonzero is_same_size is_set_to is_shared
        is_signed""",
    ),
}

# Attributes, as opposed to calls.
ATTRIBUTES: dict[str, Effect] = {
    **_rows(Effect.VIEWS, "T imag mH mT real"),
    **_rows(Effect.DETACHES, "data"),
    **_rows(Effect.EXTRACTS, "device dtype is_cpu is_cuda is_meta is_sparse nbytes ndim requires_grad shape"),
}

# They give a tuple of tensors.
SEVERAL = words(
    "aminmax chunk dsplit hsplit slogdet split split_with_sizes std_mean tensor_split unbind var_mean vsplit"
)
# In-place methods that tie the receiver to their arguments' graphs, on top of the history it has.
IN_PLACE = words(
    """add_ addbmm_ addcdiv_ addcmul_ addmm_ addmv_ addr_ arctan2_ atan2_ baddbmm_ bernoulli_ clamp_
    clamp_max_ clamp_min_ clip_ copy_ copysign_ div_ divide_ eq_ fill_ float_power_ floor_divide_ fmod_ ge_
    greater_ greater_equal_ gt_ heaviside_ hypot_ igamma_ igammac_ index_add_ index_copy_ index_fill_
    index_put_ index_reduce_ ldexp_ le_ lerp_ less_ less_equal_ lt_ masked_fill_ masked_scatter_ mul_
    multiply_ ne_ nextafter_ not_equal_ pow_ put_ remainder_ scatter_ scatter_add_ scatter_reduce_ set_ sub_
    subtract_ true_divide_ xlogy_"""
)
OVERWRITES = words(
    "copy_ fill_ index_copy_ index_fill_ index_put_ masked_fill_ masked_scatter_ put_ scatter_"
)
# How many of their first arguments only say where to write.
PLACE_ARGUMENTS = {
    **dict.fromkeys(words("index_put_ masked_fill_ masked_scatter_ put_"), 1),
    **dict.fromkeys(words("index_add_ index_copy_ index_fill_ index_reduce_"), 2),
    **dict.fromkeys(words("scatter_ scatter_add_ scatter_reduce_"), 2),
}

# Functions of `torch` that make a tensor on the host, unless given a device. The first take a shape.
SHAPED_FACTORIES = frozenset(["empty", "ones", "rand", "randn", "zeros"])
SHAPED_METHODS = words("new_empty new_ones new_zeros")
FACTORIES = SHAPED_FACTORIES | words(
    """arange bartlett_window blackman_window eye from_numpy full hamming_window hann_window kaiser_window
    linspace logspace randint randperm tensor"""
)
LEGACY_TYPES = words(
    """BFloat16Tensor BoolTensor ByteTensor CharTensor DoubleTensor FloatTensor HalfTensor IntTensor
    LongTensor ShortTensor Tensor"""
)
# A file that has none of these computes in float32.
OTHER_PRECISIONS = words("autocast half float16 double float64 dtype")
INTEGER_TYPES = words(
    """BoolTensor ByteTensor CharTensor IntTensor LongTensor ShortTensor bool int int16 int32 int64 int8
    long short uint16 uint32 uint64 uint8"""
)

# Methods of torch.distributions, and whether the result carries the parameters' graph.
DISTRIBUTION_METHODS = {"entropy": True, "log_prob": True, "rsample": True, "sample": False}

# Where the functions of OPERATIONS are.
OPERATION_PACKAGES = words(
    "torch torch.fft torch.linalg torch.nn.functional torch.nn.utils.rnn torch.special"
)
# Functions that give no tensor of the program's, and run no backward pass.
QUIET_PREFIXES = (
    "torch.cuda.",
    "torch.save",
    "torch.manual_seed",
    "torch.backends.",
    "torch.nn.utils.clip_grad",
)

# The error that a full device raises, and the words of its message.
OUT_OF_MEMORY_ERROR = "OutOfMemoryError"
OUT_OF_MEMORY_MESSAGE = re.compile("out of memory|OutOfMemoryError", re.IGNORECASE)
# What a total or a state that is a tensor usually begins as.
ZEROS = words("new_zeros tensor zeros zeros_like")
