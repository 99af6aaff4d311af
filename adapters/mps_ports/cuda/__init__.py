"""``patch("cuda")``: where there is ``mps`` and no CUDA, a program's "cuda" means ``mps``. It has no public names.

Two rules make the patch. A *device* named "cuda" is ``mps`` whoever names it, since the name may reach torch through
any library. A *question* about CUDA, such as ``torch.cuda.is_available()``, gets the Mac's GPU for an answer only if
the program asks it. Libraries that support ``mps`` get torch's own answer.
"""

from ._emulation import can_emulate_cuda as can_emulate_cuda
from ._emulation import is_user_code as is_user_code
from ._upstream import LAZY_INIT as LAZY_INIT

__all__: list[str] = []
