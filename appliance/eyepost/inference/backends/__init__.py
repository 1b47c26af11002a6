"""The runtimes that execute the networks: onnxruntime on a CPU, or TensorRT on a GPU."""
