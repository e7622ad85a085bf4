"""Serving: everything that a camera app needs, and nothing that needs torch."""

import os

# We handle pictures of people, so the engines must not send usage data. They read these on import.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# After each product, such as a tracker's, NumPy's OpenBLAS spins its threads for about 0.1 s, on
# the cores that the next frame needs. This is 2**16 clock ticks. NumPy reads it on import.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
