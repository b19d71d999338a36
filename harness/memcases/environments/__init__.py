"""Find Pythons, and build and cache the environments that runs use and the virtual GPU's C++ backend.

A stack (stack.py) describes an environment: a Python version and requirements. locks.py pins it, venvs.py installs it
with uv, and cache.py keeps the result. For virtual GPUs, small_install.py leaves NVIDIA's libraries out. Start at
venvs.py.
"""
