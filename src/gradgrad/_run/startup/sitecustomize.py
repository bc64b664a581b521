"""Python imports this as it starts, in the script of `gradgrad run` and in all its children.

A child may be any Python, so this file keeps to what every release can parse. It takes its own
folder off the path again, and then imports the `sitecustomize` that it was hiding, if there is one.
"""

import os
import sys

if os.environ.get("GRADGRAD_RUN_PYTHON") == str(sys.hexversion) + " " + sys.prefix:
    __import__("_gradgrad_hook").install()

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]
_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
