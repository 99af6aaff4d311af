"""Each operator that some release of torch lacks on ``mps`` or gets silently wrong, and what serves in its place.

A call gets the first cure that applies to it. Numbers are those of PyTorch's issues.

Three faults have no cure. One for the ignored offset of a tensor without axes (193057, 182822) would put Python into
all arithmetic. One for torch 2.7's division of integers above 2^24 (94757) would have to read the values.
"""

from mps_ops import graphs, special

from . import convolutions, indexing, layouts, padding, products, windows
from .dispatcher import Cure
from .layouts import by

_MISSING = "is missing"
_STRIDED = "is wrong on transposed or sliced input"
_LONG = "is wrong over 32,767 or more terms on M1 and M2"
_BROADCAST = "is wrong for an operand of stride 0 on some releases of macOS"
_VIEW = "can leave a tensor that has an offset or strides unwritten"
_PLANES = "is wrong for volumes whose planes have 65,536 elements"
_MASK = "is now and then wrong for a mask of a million elements"
_HUGE = "is wrong past 2^32 elements"
_INTEGERS = "refuses integers"
_INT64 = "refuses int64"
_TRANSPOSED = "refuses a transposed 3-D convolution"
_UNEVEN = "refuses sizes that do not divide"

_CONVOLUTION = "convolution _convolution"
_GAMMA_FUNCTIONS = "lgamma digamma polygamma"
_SAMPLING_IN_PLACE = "normal_ uniform_ exponential_ bernoulli_.float bernoulli_.Tensor random_ random_.from random_.to"
_SCATTERS = "scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_add scatter_reduce.two"
_UPSAMPLING = "upsample_trilinear3d upsample_nearest3d _upsample_nearest_exact3d"
_UPSAMPLING_BACKWARD = " ".join(f"{name}_backward" for name in _UPSAMPLING.split())
_BATCH_NORM_BACKWARD = "native_batch_norm_backward batch_norm_backward"

# fmt: off
TORCH_CURES = [
    # Operators that torch lacks.
    Cure("_standard_gamma", _MISSING, by(special.draw_gamma)),
    Cure("_standard_gamma_grad", _MISSING, by(special.gamma_gradient)),
    Cure("_sample_dirichlet", _MISSING, by(special.draw_dirichlet)),
    Cure("_dirichlet_grad", _MISSING, by(special.dirichlet_gradient)),
    Cure("poisson", _MISSING, by(special.draw_poisson)),
    Cure("binomial", _MISSING, by(special.draw_binomial)),
    Cure("_convert_indices_from_coo_to_csr", _MISSING, by(graphs.pointers_of_index)),
    Cure("_unique", _MISSING, indexing.unique),
    Cure("index_reduce", _MISSING, indexing.index_reduce),
    Cure("max_pool3d", _MISSING, windows.max_pool3d, last=8),
    Cure("max_pool3d_with_indices", _MISSING, windows.max_pool3d_with_indices),
    Cure("adaptive_max_pool3d", _MISSING, windows.adaptive_max_pool3d),
    Cure("max_pool3d_with_indices_backward adaptive_max_pool3d_backward", _MISSING, windows.max_pool3d_backward),
    Cure("max_unpool2d max_unpool3d", _MISSING, windows.max_unpool),
    Cure("avg_pool3d", _MISSING, windows.avg_pool3d),
    Cure("avg_pool3d_backward", _MISSING, windows.avg_pool3d_backward),
    Cure("_adaptive_avg_pool3d", _MISSING, windows.adaptive_avg_pool),
    Cure("_adaptive_avg_pool3d_backward", _MISSING, windows.adaptive_avg_pool_backward),
    Cure("upsample_trilinear3d.vec", _MISSING, windows.upsample_trilinear3d, last=7),
    Cure("upsample_nearest3d.vec", "runs on the CPU and passes no gradient", windows.decomposed, last=7),
    Cure(_UPSAMPLING, _MISSING, windows.upsample),
    Cure(_UPSAMPLING_BACKWARD, _MISSING, windows.upsample_backward),

    # Calls that torch refuses.
    Cure(_CONVOLUTION, _TRANSPOSED, convolutions.transposed_3d, convolutions.is_transposed_3d, last=7),
    Cure("convolution_backward", _TRANSPOSED, convolutions.transposed_3d_backward,
         convolutions.is_transposed_3d_backward, last=7),
    Cure(f"{_CONVOLUTION} convolution_backward", f"{_TRANSPOSED} in half precision", layouts.in_float32,
         convolutions.is_half_transposed_3d, first=8),
    Cure("scatter_reduce.two", "refuses int64, and int32 on macOS 14", by(graphs.scatter_integer_extremes),
         indexing.scatters_integer_extremes, last=12),
    Cure("index_reduce", _INT64, indexing.index_reduce, indexing.is_int64, first=12),
    Cure("_adaptive_avg_pool2d", _UNEVEN, windows.adaptive_avg_pool, windows.is_uneven, last=15),
    Cure("_adaptive_avg_pool2d_backward", _UNEVEN, windows.adaptive_avg_pool_backward, windows.is_uneven_backward,
         last=15),
    Cure("grid_sampler_2d", "refuses border padding and bicubic interpolation", convolutions.by_decomposition,
         convolutions.is_unsupported_sampling, last=10),
    Cure("linear", _INTEGERS, products.linear, products.is_integer),
    Cure("addmm", _INTEGERS, products.add_product, products.is_integer, last=8),
    Cure("addbmm baddbmm", _INTEGERS, products.add_product, products.is_integer, last=10),

    # Calls that torch gets wrong without an error.
    Cure(_GAMMA_FUNCTIONS, _STRIDED, layouts.on_contiguous, layouts.any_is_strided, last=11),  # 132605
    Cure("softplus softplus_backward", _STRIDED, layouts.on_contiguous, layouts.any_is_strided, last=14),  # 131736
    Cure("where.self", _STRIDED, layouts.on_contiguous, layouts.any_is_strided, first=8, last=8),  # 150967
    Cure(_BATCH_NORM_BACKWARD, _STRIDED, layouts.on_contiguous, layouts.has_strided_input, last=13),  # 175189
    Cure(_SAMPLING_IN_PLACE, _VIEW, layouts.fill_a_copy, layouts.is_view, last=9),  # 165267
    Cure(_CONVOLUTION, _STRIDED, layouts.on_contiguous, convolutions.is_strided),  # 169342, 192212
    Cure("convolution_backward", _STRIDED, layouts.on_contiguous, convolutions.is_strided_backward),
    Cure("convolution_backward", "is wrong for a batch of 65,536", convolutions.backward_by_halves,
         convolutions.is_huge_batch),  # 96225
    Cure("constant_pad_nd reflection_pad3d replication_pad3d", _PLANES, padding.with_four_axes,
         padding.has_large_planes),  # 194922
    Cure("reflection_pad3d_backward replication_pad3d_backward", _PLANES, padding.with_four_axes,
         padding.has_large_planes_backward),
    Cure("fill_.Scalar", "misplaces bytes at an offset", layouts.fill_a_copy, layouts.is_unaligned,
         first=12, last=12),  # 183631
    Cure("copy_", "can lose data in an upload that does not block, or in a download that casts",
         layouts.blocking_copy, layouts.is_unsafe_copy),  # 139550, 189563, 197715
    Cure("mm addmm bmm baddbmm", _VIEW, layouts.into_new_memory, layouts.is_view, last=13, writes=True),  # 193385
    Cure(_SCATTERS, _VIEW, layouts.into_new_memory, layouts.is_view, last=12, writes=True),  # 163327
    Cure("index_add", _VIEW, layouts.into_new_memory, layouts.is_view, last=13, writes=True),  # 176159
    Cure("mm bmm linear", _BROADCAST, products.on_copies, products.has_broadcast),  # 180236, 180201
    Cure("addmm baddbmm", _BROADCAST, products.on_copies, products.has_broadcast_after_first),
    Cure("linear_backward", _BROADCAST, products.on_copies, products.has_broadcast_backward),  # 189565
    Cure("linear", _STRIDED, layouts.on_contiguous, layouts.any_is_strided, first=8, last=8),  # 161640
    Cure("mm", _LONG, products.product, products.is_long, last=13),  # 193487
    Cure("addmm", _LONG, products.add_product, products.adds_long, last=13),
    Cure("linear", _LONG, products.linear, products.is_long_linear, last=13),
    Cure("linear_backward", _LONG, products.linear_backward, products.is_long_linear_backward, last=13),
    Cure("bmm", _LONG, products.product, products.is_long),  # 195163
    Cure("baddbmm", _LONG, products.add_product, products.adds_long),
    Cure("linear", "is wrong past 65,536 batches", products.linear, products.has_many_batches,
         first=12, last=13),  # 189495
    Cure("index.Tensor", _MASK, indexing.index, indexing.has_huge_mask, last=11),  # 178079
    Cure("_index_put_impl_", _MASK, indexing.index_put, indexing.has_huge_mask, last=11),
    Cure("masked_select", _MASK, indexing.masked_select, indexing.selects_by_huge_mask, last=11),
    Cure("sort.stable", "is wrong past 256 int64 values", indexing.sort, indexing.is_long_int64_sort,
         last=13),  # 155560
    Cure("sort.stable", _STRIDED, layouts.on_contiguous, layouts.is_strided, last=13),  # 175187
    Cure("_unique _unique2", "gives a wrong inverse for large int64 values", indexing.unique,
         indexing.wants_int64_inverse),  # 195595
    Cure("scatter_reduce.two", "hangs the GPU on NaN", indexing.scatter_without_nan, indexing.may_scatter_nan,
         first=13, last=15),  # 196203
    Cure("amax amin", "is wrong for int64", indexing.int64_extreme, indexing.is_int64, first=13, last=13),  # 187976
    Cure("sum.dim_IntList mean.dim amax amin", _HUGE, products.reduce_by_halves, products.is_huge, last=14),  # 194082
    Cure("bmm", _HUGE, products.bmm_by_halves, products.is_huge, last=14),
]

TORCHVISION_CURES = [
    Cure("_roi_align_backward _roi_pool_backward _ps_roi_align_backward _ps_roi_pool_backward", "refuses float16",
         layouts.in_float32, layouts.is_half),
]
# fmt: on
