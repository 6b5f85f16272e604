"""The torch-free runner that ships in ONNX exports, as run_onnx.py."""
