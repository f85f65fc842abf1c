# The fields of a stage are described in src/npubuild/engine/pipeline.py.
doc: Partition and memory. Needs no data.
stages:
  source:
    doc: The model's bytes, from a path, a URL or a built-in architecture.
    run: npubuild.stages.source
    settings: [model.builtin, model.hub, model.sha256]
    watch: npubuild.stages.inputs.watch:model
    locations: [model.path, model.url, mirrors, exporter]
    libraries: [numpy, onnx, protobuf]

  import:
    doc: The canonical float graph, checked against the source.
    run: npubuild.stages.import_model
    settings: [model.inputs, model.outputs]
    reads: [source/]
    libraries: &onnx [numpy, onnx, onnxruntime, protobuf]

  legalize:
    doc: The graph rewritten for the target, and what falls back to the CPU.
    run: npubuild.stages.legalize
    settings: [target.operators, target.deny, quant.opens_gates, quant.format,
               target.memories, target.compute, target.layout, target.strategies]
    reads: [import/graph.ir, import/encodings.json]
    libraries: *onnx

  assign:
    doc: The width of each tensor and each layer's weights.
    run: npubuild.stages.assign
    settings: [target.name, quant.name, quant.format, quant.widening, quant.layers]
    reads: [import/encodings.json, legalize/layers.json]

  plan:
    doc: Order, cuts, addresses, the command stream and a latency estimate.
    run: npubuild.stages.plan
    settings: [target.memories, target.compute, target.latency, target.layout, target.strategies, target.objective,
               target.cpu_fallback, limits.memory, limits.activations, limits.spills, limits.latency]
    reads: [legalize/layers.json, assign/precision.json]
    publish: [program/]

  fit:
    doc: Judges the partition, and reports all that is known without data.
    run: npubuild.stages.report
    settings: [name, target.name, quant.name, limits.fallbacks, target.cpu_fallback]
    reads: [source/facts, import/facts, legalize/facts, assign/facts, plan/facts, plan/schedule.json]
    libraries: [jinja2, pygal]
    publish: [report.json, report.html]
