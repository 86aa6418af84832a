#!/usr/bin/env bash
# Installs llama.cpp, downloads a small open model from Hugging Face, and prints the path of its GGUF file.
# Usage: fetch.sh [NAME]    A vision model also gets NAME.mmproj.gguf.
source "$(dirname "$0")/../tools.sh"
name=${1:-SmolLM2-360M-Instruct}
model=$CACHE/models/$name.gguf

need conda_install llama-server:llama.cpp curl:curl
if [ ! -f "$model" ]; then
  need_node
  work=$CACHE/models/$name
  say "Downloading HuggingFaceTB/$name into $CACHE/models (once)"
  for file in config.json tokenizer.json tokenizer_config.json model.safetensors; do
    curl --fail --location --no-progress-meter --retry 3 --create-dirs --output "$work/$file" \
      "${HF_ENDPOINT:-https://huggingface.co}/HuggingFaceTB/$name/resolve/main/$file" ||
      die "cannot download $name. To use an endpoint of your own, set OPENAI_BASE_URL and OPENAI_MODEL."
  done
  encoder=
  [[ $name != SmolVLM* ]] || encoder=$CACHE/models/$name.mmproj.gguf
  node "$ROOT/hack/model/gguf.ts" "$work" "$work/bf16.gguf" "$encoder"
  llama-quantize "$work/bf16.gguf" "$work/q8.gguf" Q8_0 >"$work/log" 2>&1 || die "cannot quantize $name: see $work/log."
  mv "$work/q8.gguf" "$model"
  rm -r "$work"
fi
echo "$model"
