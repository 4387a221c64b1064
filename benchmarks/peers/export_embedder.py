"""Write a BERT or MPNet for ONNX Runtime and OpenVINO, in fp32 and int8.

Usage: export_embedder.py MODEL_DIR OUT_DIR
"""

import random
import sys
from pathlib import Path
from pydoc_data.topics import topics

import nncf
import onnx
import openvino as ov
import torch
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model
from transformers import AutoModel, AutoTokenizer

EXAMPLE = torch.full((2, 9), 100), torch.tensor([[1] * 9, [1] * 5 + [0] * 4])


class Stock(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask):
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


class MultiHeadAttention(torch.autograd.Function):
    """ONNX Runtime's op. Tracing needs only the shape of its result."""

    @staticmethod
    def forward(_, heads, queries, *inputs):
        return queries.clone()

    @staticmethod
    def symbolic(graph, heads, queries, *inputs):
        absent = graph.op("prim::Constant").setType(torch.OptionalType.ofTensor())
        inputs = [absent if each is None else each for each in inputs]
        op = graph.op("com.microsoft::MultiHeadAttention", queries, *inputs, num_heads_i=heads)
        return op.setType(queries.type())


class Fused(Stock):
    """The optimizer does not fuse MPNet's attention, and the op's flash kernel takes no mask."""

    def __init__(self, model, is_masked):
        super().__init__(model)
        self.is_masked, self.heads = is_masked, model.config.num_attention_heads

    def forward(self, ids, mask):
        rows, encoder = self.model.embeddings(input_ids=ids), self.model.encoder
        mask = mask.int() if self.is_masked else None
        is_mpnet = self.model.config.model_type == "mpnet"
        bias = encoder.compute_position_bias(rows[:1]) if is_mpnet else None

        def attend(*projections):
            qkv = [each(rows) for each in projections]
            return MultiHeadAttention.apply(self.heads, *qkv, None, mask, bias)

        for layer in encoder.layer:
            outer = layer.attention
            if is_mpnet:
                inner = outer.attn
                rows = outer.LayerNorm(inner.o(attend(inner.q, inner.k, inner.v)) + rows)
            else:
                inner = outer.self
                rows = outer.output(attend(inner.query, inner.key, inner.value), rows)
            rows = layer.output(layer.intermediate(rows), rows)
        return rows


def write_onnx(module, out, graph):
    path, config = out / f"{graph}-fp32.onnx", module.model.config
    axes = {name: {0: "texts", 1: "tokens"} for name in ("ids", "mask", "rows")}
    names = {"input_names": ["ids", "mask"], "output_names": ["rows"], "dynamic_axes": axes}
    torch.onnx.export(module.eval(), EXAMPLE, path, opset_version=17, dynamo=False, **names)
    optimized = optimize_model(str(path), "bert", config.num_attention_heads, config.hidden_size)
    print(graph, {op: n for op, n in optimized.get_fused_operator_statistics().items() if n})
    optimized.save_model_to_file(str(path))
    for scales in ("channel", "tensor"):
        quantize_dynamic(
            path,
            out / f"{graph}-{scales}.onnx",
            op_types_to_quantize=["MatMul", "Attention"],
            per_channel=scales == "channel",
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )


def write_openvino(module, tokenizer, out):
    model = ov.convert_model(module.eval(), example_input=EXAMPLE, input=[[-1, -1]] * 2)
    ov.save_model(model, out / "float.xml", compress_to_fp16=False)
    words, draw = " ".join(topics.values()).split(), random.Random(0)
    starts = draw.sample(range(len(words) - 150), 64)
    texts = [" ".join(words[at : at + draw.randint(8, 150)]) for at in starts]
    encoded = (tokenizer(text, truncation=True, return_tensors="np") for text in texts)
    samples = [[each["input_ids"], each["attention_mask"]] for each in encoded]
    kind = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(samples)}
    static = nncf.quantize(model.clone(), nncf.Dataset(samples), **kind)
    ov.save_model(static, out / "static.xml", compress_to_fp16=False)
    ov.save_model(nncf.compress_weights(model), out / "dynamic.xml", compress_to_fp16=False)


def main(folder, out):
    model = AutoModel.from_pretrained(folder).requires_grad_(False)
    eager = AutoModel.from_pretrained(folder, attn_implementation="eager").requires_grad_(False)
    write_onnx(Stock(eager), Path(out), "stock")
    write_onnx(Fused(eager, is_masked=True), Path(out), "fused")
    write_onnx(Fused(eager, is_masked=False), Path(out), "unpadded")
    write_openvino(Stock(model), AutoTokenizer.from_pretrained(folder), Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
