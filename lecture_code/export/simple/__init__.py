"""The short versions that `lecture-code export NAME --simple` prints, one a file.

They are plain Triton, for a GPU. An export adds `parts/cpu.py`, and so runs without one too.
"""
