"""Import a trained network as a float ONNX graph with the bundle's inputs and outputs."""
