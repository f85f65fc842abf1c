# Laid over the other pipelines if further recipes go into one package with this one.
when: package
stages:
  bundle:
    doc: The other models of the package, which are built first.
    run: npubuild.stages.bundle
    settings: [package, limits.memory]
    watch: npubuild.stages.inputs.watch:package
    locations: [companions]
    reads: [plan/facts]
    publish: [kit/]

  emit: {settings: [package]}
  compile: {reads: [bundle/kit/]}
  report: {reads: [bundle/facts]}
  release: {reads: [bundle/kit/]}
