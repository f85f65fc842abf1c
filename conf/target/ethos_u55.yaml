# Vela's own figures replace the estimates. Set the memories to those of your chip.
defaults: [family/ethos]
name: ethos_u55
description: Arm Ethos-U55 with 128 multiply-accumulates a cycle
soc: ethos_u55_128
compute: {array: [8, 16], vector_bytes: 4}
rules:
  MatMul:
    - {says: The U55 multiplies two tensors only at 8 bits., when: {bits: 16}, need: {constant_second: true, second_rank: 2}}
  ConvTranspose:
    - {says: The U55 takes it only at 8 bits., need: {bits: 8}}
  ArgMax:
    - {says: The U55 chooses among at most 127 values of 8 bits., need: {along: {max: 127}, bits: 8}}
  Resize:
    - {says: Vela 5.2 cannot compile a linear Resize for the U55., need: {mode: nearest}}
