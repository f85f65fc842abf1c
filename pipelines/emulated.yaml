# Laid over the other pipelines for a target whose SDK has an emulator.
when: target.emulator
stages:
  emulate:
    doc: Accuracy of the device binary in the vendor's emulator, if there is a binary.
    run: npubuild.stages.emulate
    settings: [target.toolchain, metrics, preprocess, io]
    watch: npubuild.stages.inputs.watch:emulator
    locations: [toolchain, project]
    reads: [import/graph.ir, import/tail.ir, import/interface.json, eval_samples/, payload/kit/, compile/]
    libraries: [numpy, onnx, onnxruntime, pillow, protobuf]

  report: {reads: [emulate/facts]}
