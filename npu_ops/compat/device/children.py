"""Passes the device on to child processes, through their environment.

A folder on PYTHONPATH declares a device plug-in, which torch loads as it is imported.
"""

import os
import sys
from pathlib import Path

from npu_ops.backends.ascend.chips import Chip
from npu_ops.compat.device import build, imports

VARIABLE = "NPU_OPS_VIRTUAL_NPU"  # "chip cann devices"
REPORT_VARIABLE = "NPU_OPS_VIRTUAL_NPU_REPORT"

_PLUG_IN = "npu_ops_virtual_npu-1.dist-info"
# For a child whose first import is torch_npu or its kin, and to hide the real ones from torch.
_FORWARDER = """\
import importlib, sys
import torch
from npu_ops.compat import installation
installation.inherit(needed_by=__name__)
sys.modules.pop(__name__, None)
importlib.import_module(__name__)
"""
_FILES = {
    f"{_PLUG_IN}/METADATA": "Metadata-Version: 2.1\nName: npu_ops_virtual_npu\nVersion: 1\n",
    f"{_PLUG_IN}/entry_points.txt": (
        "[torch.backends]\nnpu_ops = npu_ops.compat.installation:inherit\n"
    ),
    **{f"{name}.py": _FORWARDER for name in imports.REPLACED if "." not in name},
}


def folder() -> Path:
    home = build.cache() / "virtual-npu-site-1"  # a change to the files needs a new number
    for name, text in _FILES.items():
        if not (home / name).exists():
            with build.writing(home / name) as draft:
                draft.write_text(text)
    return home


def pass_on(chip: Chip, devices: int) -> None:
    home = str(folder())
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join([home, *(x for x in paths if x not in ("", home))])
    if home not in sys.path:  # multiprocessing gives its children this list instead
        sys.path.insert(1, home)
    os.environ[VARIABLE] = f"{chip.name} {chip.cann} {devices}"
