"""Exports a model of the Hugging Face hub to ONNX: hub.py SETTINGS_JSON FILE. It needs no part of npubuild."""

import json
import sys
from typing import Any


def export(settings: dict[str, Any], file: str) -> None:
    try:
        import torch

        model = _load(settings["name"], settings["revision"])
    except ModuleNotFoundError as error:
        sys.exit(
            f"{error.name} is missing. Install npubuild with its extra [hub], or set exporter to a Python that has it."
        )

    class Chain(torch.nn.ModuleList):  # type: ignore[misc]
        def forward(self, values: Any) -> Any:
            for part in self:
                values = part(values)
                values = values if torch.is_tensor(values) else values[0]
            return values

    chain = Chain([model.get_submodule(name) for name in settings.get("modules") or [""]]).eval()
    del model
    example = torch.zeros(settings["shape"], dtype=getattr(torch, settings.get("dtype", "float32")))
    program = torch.onnx.export(chain, (example,), input_names=["input"], output_names=["output"], opset_version=18)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(file, external_data=True)


def _load(name: str, revision: str) -> Any:
    if name.startswith("timm/"):
        import timm

        return timm.create_model(f"hf-hub:{name}@{revision}", pretrained=True)
    import transformers

    # The class that the checkpoint names has the task's head, which AutoModel would leave out.
    named = transformers.AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False).architectures
    kind = getattr(transformers, named[0]) if named else transformers.AutoModel
    return kind.from_pretrained(name, revision=revision, attn_implementation="eager", use_safetensors=True).float()


if __name__ == "__main__":
    export(json.loads(sys.argv[1]), sys.argv[2])
