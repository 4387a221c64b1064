#!/usr/bin/env bash
# Install ONNX Runtime and OpenVINO into CACHE/embedders/venv, link a driver to llama.cpp, and
# write each model in all their formats into CACHE/embedders/NAME.
# Usage: setup_embedders.sh CACHE MODEL...
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
"$here/setup_llama.sh" "${1:?usage: setup_embedders.sh CACHE MODEL...}"
cache=$(cd "$1" && pwd)
shift
export DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1 OPENVINO_TELEMETRY_OPTOUT=1 ORT_DISABLE_TELEMETRY=1
dir=$cache/embedders llama=$cache/llama-source

if [ ! -f "$dir/venv/ready" ]; then
    python3 -m venv "$dir/venv"
    "$dir/venv/bin/pip" install -q --no-compile torch==2.13.0 transformers==4.57.6 sentencepiece \
        onnx==1.24.0 onnxruntime==1.32.0 nncf==3.4.0 openvino==2026.4.1
    "$dir/venv/bin/pip" uninstall -qy openvino-telemetry
    touch "$dir/venv/ready"
fi
if [ "$here/llama_embed.c" -nt "$dir/llama_embed.so" ]; then
    cc -O2 -shared -fPIC "$here/llama_embed.c" -o "$dir/llama_embed.so" -I "$llama/src/include" \
        -I "$llama/src/ggml/include" -L "$llama/build/bin" -Wl,-rpath,"$llama/build/bin" -lllama
fi

for model; do
    out=$dir/${model##*/}
    [ -f "$out/ready" ] && continue
    mkdir -p "$out"
    folder=$("$dir/venv/bin/hf" download "$model" --quiet \
        --include '*.json' --include model.safetensors --include vocab.txt)
    cp "$folder/tokenizer.json" "$out"
    echo "Exporting $model; see $out/log"
    {
        "$dir/venv/bin/python" "$here/export_embedder.py" "$folder" "$out"
        if grep -q '"model_type": "bert"' "$folder/config.json"; then # llama.cpp has no MPNet
            for type in f32 f16 q8_0; do
                "$dir/venv/bin/python" "$llama/src/convert_hf_to_gguf.py" "$folder" \
                    --outtype $type --outfile "$out/$type.gguf"
            done
        fi
    } >"$out/log" 2>&1
    touch "$out/ready"
done
