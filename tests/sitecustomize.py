"""Python runs this in every process that the tests start, Ray's workers included, as it is on their PYTHONPATH.

Most of them do little more than import torch and Ray, and would spend 40% of their time collecting garbage.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(50_000)
atexit.register(gc.freeze)
# After gc.freeze, Triton prints a leak report at exit that buries any traceback. torch needs it only on a GPU.
if not os.path.exists("/dev/nvidiactl"):
    sys.modules["triton"] = None
if "PRELOADED_INTERPRETER_SOCKET" in os.environ:
    from support.preloaded_interpreter import delegate_to_server

    delegate_to_server()
