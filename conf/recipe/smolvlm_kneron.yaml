# @package _global_
# SmolVLM-500M's vision encoder and connector on the KL730. It needs the extra [hub]. To build it, set
# data.calibration to a folder of images.
defaults:
  - override /target: kl730

model:
  hub:
    name: HuggingFaceTB/SmolVLM-500M-Instruct
    revision: 753c1752602b5e739af7a7fa6947a635051897a3
    modules: [model.vision_model, model.connector]
    shape: [1, 3, 512, 512]
preprocess: {interpolation: lanczos, divide_by: 255, mean: 0.5, std: 0.5}
data: {calibration_count: 16, evaluation_count: 4}
# At 8 bits throughout, its outliers ruin it. Only the output stays narrow.
quant: {layers: {"*": int16, output: int8}}
