"""Turns an ONNX graph into plain TensorFlow ops, spelled as a person would write them."""
