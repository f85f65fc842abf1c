# Laid over the other pipelines, last, for a release of a recipe that has a lock.
when: locked
stages:
  unlock:
    doc: The content of the lock, if no input has drifted from it.
    run: npubuild.stages.unlock
    settings: [recipe]
    watch: npubuild.stages.inputs.watch:lock
    locations: [lock, model.path, model.hub, data.calibration, data.evaluation, data.annotations, data.loader, metrics, project]

  legalize: {reads: [unlock/equalise/graph.ir, unlock/quantize/quantization.bin]}
  assign: &restored
    anew: true
    doc: As the lock has it.
    run: npubuild.stages.restore
    reads: [unlock/]
  equalise: *restored
  diagnose: *restored

  quantize:
    anew: true
    doc: simulated.onnx, from the lock's encodings.
    run: npubuild.stages.quantize
    settings: [quant.rounding]
    reads: [unlock/, import/interface.json, legalize/layers.json, assign/precision.json, equalise/graph.ir]
    libraries: [numpy, onnx, onnxruntime, pillow, protobuf]
    publish: [simulated.onnx, simulated.onnx.data, encodings.json]

  evaluate: {reads: [unlock/facts.json, unlock/evaluate/]}
  payload: {reads: [unlock/import/, unlock/payload/]}
