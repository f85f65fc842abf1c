# Laid over the other pipelines for quant=mixed, once there is data.
when: quant.searches
stages:
  sensitivity:
    doc: The noise that each tensor and each layer's weights alone put into the outputs.
    run: npubuild.stages.sensitivity
    settings: [quant.format, quant.method]
    reads: [import/interface.json, import/encodings.json, legalize/layers.json, equalise/, samples/]
    libraries: &onnx [numpy, onnx, onnxruntime, pillow, protobuf]

  assign:
    run: npubuild.stages.assign_mixed
    settings: [quant.method, metrics, limits.agreement, limits.sqnr_db, limits.metrics,
               target.memories, target.compute, target.latency, target.layout, target.strategies, target.objective,
               limits.memory, limits.activations, limits.spills, limits.latency]
    watch: npubuild.stages.inputs.watch:metric_code
    locations: [project]
    reads: [import/graph.ir, import/tail.ir, import/interface.json, equalise/, sensitivity/, eval_samples/]
    libraries: *onnx
