import os

os.environ.setdefault("OMP_NUM_THREADS", "1")  # test files run side by side
