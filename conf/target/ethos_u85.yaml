defaults: [family/ethos]
name: ethos_u85
description: Arm Ethos-U85 with 256 multiply-accumulates a cycle
soc: ethos_u85_256
compute: {array: [16, 16], vector_bytes: 8}
