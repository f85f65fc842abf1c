"""What quantization costs: by output, by layer, and in the metrics of a task."""
