# Laid over the other pipelines for a target whose adapter writes the integer arithmetic itself.
when: target.generates
stages:
  generate:
    doc: The model in C or TOSA, with a golden frame.
    run: npubuild.stages.generate
    plugins: ["{toolchain}.generator"]
    settings: [io, preprocess, target.toolchain, target.memories, target.compute, target.layout, target.strategies]
    reads: [import/interface.json, legalize/layers.json, assign/precision.json, equalise/graph.ir, quantize/quantization.bin,
            samples/]
    libraries: [jinja2, numpy, onnx, onnxruntime, pillow, protobuf]
    after: [fit]
    publish: [kit/]

  compile: {reads: [generate/kit/]}
  simulate:
    run: npubuild.stages.selftest
    settings: [target.toolchain]
    watch: npubuild.stages.inputs.watch:toolchain
    locations: [toolchain]
    reads: [generate/kit/, compile/]
  release: {reads: [generate/kit/, simulate/program/]}
