"""Quantised models beside llama.cpp and ONNX Runtime. docs/benchmarks.md has the method."""
