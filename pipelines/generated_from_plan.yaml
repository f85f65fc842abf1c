# Laid over generated.yaml for a target whose generated code runs our plan.
when: runs_plan
stages:
  generate: {reads: [plan/program/memory.json, plan/program/commands.bin]}
