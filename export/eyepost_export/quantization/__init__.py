"""INT8 and FP16 graphs for each target, and their validation against FP32."""
