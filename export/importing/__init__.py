"""From a third party's ONNX model to a verified bundle. Nothing here needs torch."""
