"""The global settings through which one test could change the result of another.

pytest itself restores the warning filters after each test, and the ``simulate`` fixture restores the simulator.
"""

import os
from pathlib import Path

import torch
from tqdm import tqdm

import mps_ports
from mps_ports._core.patching import applied

_VARIABLE_PREFIXES = ("MPS_PORTS_", "PYTORCH_MPS_", "PYTORCH_ENABLE_MPS_")


def _flag(owner, name):
    return lambda: getattr(owner, name), lambda value: setattr(owner, name, value)


def _variables(prefixes):
    def get():
        return {name: os.environ[name] for name in os.environ if name.startswith(prefixes)}

    def put(values):
        for name in get():
            del os.environ[name]
        os.environ.update(values)

    return get, put


def _set_patched_ports(ports):
    for port in set(applied) - ports:
        mps_ports.unpatch(port)
    for port in ports:
        mps_ports.patch(port)


# A function that reads each setting, and one that writes it. A test that leaves one of these changed fails.
_GUARDED = {
    "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "the default device": (torch.get_default_device, torch.set_default_device),
    "the number of threads": (torch.get_num_threads, torch.set_num_threads),
    "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "autograd's multithreading": (torch._C._is_multithreading_enabled, torch.autograd.set_multithreading_enabled),
    "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "deterministic mode": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "the precision of matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    "oneDNN": _flag(torch.backends.mkldnn, "enabled"),
    "the patched ports": (lambda: set(applied), _set_patched_ports),
    "the working folder": (Path.cwd, os.chdir),
    "the environment": _variables(_VARIABLE_PREFIXES),
}
# The frameworks change these themselves, when they are imported, seeded or run. So they are restored without blame.
_RESTORED = {
    "cuDNN's benchmark": _flag(torch.backends.cudnn, "benchmark"),
    "cuDNN's deterministic mode": _flag(torch.backends.cudnn, "deterministic"),
    "Lightning's seed": _variables(("PL_GLOBAL_SEED", "PL_SEED_WORKERS")),
}


def close_progress_bars():
    """Close the bars that a framework left open as it failed. Later bars would be drawn on the lines below them."""
    for bar in list(tqdm._instances):
        bar.close()


def read():
    """Return the value of each setting, by name."""
    return {name: get() for name, (get, _) in (_GUARDED | _RESTORED).items()}


def restore(before):
    """Put back the settings that ``read`` returned, and return a message for each guarded one that had changed."""
    leaks = []
    for name, (get, put) in (_GUARDED | _RESTORED).items():
        if (now := get()) != before[name]:
            put(before[name])
            if name in _GUARDED:
                leaks.append(f"{name} went from {before[name]} to {now}")
    return leaks
