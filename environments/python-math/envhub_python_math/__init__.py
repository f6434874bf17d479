"""Answer arithmetic, counting and word problems by running Python."""

from envhub_python_math.env import PythonMath

__all__ = ["PythonMath"]
