"""The `tensorrt` back end: its engine, CUDA memory and streams, and engine builds."""
