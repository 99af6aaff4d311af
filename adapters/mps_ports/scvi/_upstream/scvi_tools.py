"""The private names of scvi-tools. Those that it documents for subclasses of its models are not listed."""

from collections.abc import Iterator
from typing import Any

from scvi.dataloaders import DeviceBackedDataSplitter

from ..._core.changes import Change, rebind
from ..._core.fallback import NotCovered, report_fallback
from ..._core.private import find_private, require_attributes, require_private
from ..._core.wrapping import Method, wrap, wrapping_changes

ProgressBar = find_private("scvi.train._progress:ProgressBar")
SimpleLogger = find_private("scvi.train._logger:SimpleLogger")
apply_to_collection = find_private("scvi.module.base._decorators:_apply_to_collection")
get_max_epochs_heuristic = find_private("scvi.model._utils:get_max_epochs_heuristic")

# These are wrapped, so each is a path that is looked up when a table of changes is built.
PARSE_DEVICE_ARGS = "scvi.model._utils:parse_device_args"
MOVE_DATA_TO_DEVICE = "scvi.module.base._decorators:_move_data_to_device"
LOAD_SAVED_FILES = "scvi.model.base._save_load:_load_saved_files"
LOG_NB = "scvi.distributions._negative_binomial:log_nb_positive"
LOG_ZINB = "scvi.distributions._negative_binomial:log_zinb_positive"
LOG_MIXTURE_NB = "scvi.distributions._negative_binomial:log_mixture_nb"
PAIRS_SAMPLER = "scvi.model.base._differential:pairs_sampler"
RAW_COUNTS_PROPERTIES = "scvi.model._utils:scrna_raw_counts_properties"
# Releases from 1.5 on have these, to find out and remember which operators mps lacks.
_PROBES = "scvi.distributions._utils:_mps_supports", "scvi.distributions._utils:_mps_supports_lgamma_on_noncontiguous"

_SETUP_STORES = "_setup_adata_manager_store", "_per_instance_manager_store"


def wrapping(work: str, wrappers: dict[str, Method]) -> Iterator[Change]:
    """Yield the changes that wrap the functions and methods at these paths, and warn of any that is missing.

    Args:
        work: What the warning calls the work that the wrappers serve.
        wrappers: For each path, a function that is called as ``wrapper(upstream, *args, **kwargs)``.
    """
    for path, wrapper in wrappers.items():
        try:
            require_private(upstream := find_private(path))
        except NotCovered as reason:
            report_fallback("scvi", work, reason)
            continue
        if "." in path.partition(":")[2]:
            owner, _, name = path.rpartition(".")
            yield from wrapping_changes(find_private(owner), {name: wrapper})
        else:
            yield rebind(upstream, wrap(upstream, wrapper), scope="scvi")


def torch_device(accelerator: str, device: Any) -> Any:
    """Return the device that scvi-tools means by these two arguments, or raise ``NotCovered``."""
    return find_private(PARSE_DEVICE_ARGS)(accelerator, device, "torch", True)[2]


def forget_probes() -> None:
    """Make scvi-tools find out again which operators ``mps`` has."""
    for probe in map(find_private, _PROBES):
        if hasattr(probe, "cache_clear"):
            probe.cache_clear()


def share_setups(cls: type, other: type) -> None:
    """Let either model class use an AnnData that the other's ``setup_anndata`` has prepared."""
    try:
        require_attributes(other, *_SETUP_STORES)
    except NotCovered as reason:
        report_fallback("scvi", "Using data that another class has set up", reason)
        return
    for name in _SETUP_STORES:
        setattr(cls, name, getattr(other, name))


def require_loop_names(splitter: object) -> None:
    """Raise ``NotCovered`` unless this release has all that the training loop needs."""
    require_private(ProgressBar, SimpleLogger)
    if isinstance(splitter, DeviceBackedDataSplitter):
        require_attributes(splitter, "_get_tensor_dict")
