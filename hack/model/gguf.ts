// Rewrites a SmolLM2 or SmolVLM checkpoint (bfloat16 safetensors) as GGUF. llama.cpp's own converter would need PyTorch.
// Usage: node gguf.ts CHECKPOINT_DIRECTORY OUTPUT [VISION_ENCODER_OUTPUT]
import { appendFileSync, openSync, readFileSync, readSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';

const [directory, output, visionOutput] = process.argv.slice(2) as [string, string, string?];
const ALIGNMENT = 32;
const TENSOR = { f32: 0, bf16: 30 };
const VALUE = { uint32: 4, int32: 5, float32: 6, bool: 7, string: 8, array: 9 };
const TOKEN = { normal: 1, control: 3 };
const NAMES = {
  'model.text_model': 'model',
  lm_head: 'output',
  'model.embed_tokens': 'token_embd',
  'model.norm': 'output_norm',
  'model.layers': 'blk',
  input_layernorm: 'attn_norm',
  post_attention_layernorm: 'ffn_norm',
  'self_attn.q_proj': 'attn_q',
  'self_attn.k_proj': 'attn_k',
  'self_attn.v_proj': 'attn_v',
  'self_attn.o_proj': 'attn_output',
  'mlp.gate_proj': 'ffn_gate',
  'mlp.up_proj': 'ffn_up',
  'mlp.down_proj': 'ffn_down',
};
const VISION_TENSOR = /^model\.(vision_model|connector)\./;
const VISION_NAMES = {
  'model.connector.modality_projection.proj': 'mm.model.fc',
  'model.vision_model': 'v',
  'embeddings.patch_embedding': 'patch_embd',
  'embeddings.position_embedding': 'position_embd',
  'encoder.layers': 'blk',
  post_layernorm: 'post_ln',
  layer_norm: 'ln',
  'self_attn.out_proj': 'attn_out',
  'mlp.fc1': 'ffn_up',
  'mlp.fc2': 'ffn_down',
};

interface Tensor {
  shape: number[];
  data_offsets: [number, number];
}

const [checkpoint, tokenizer, chat] = ['config', 'tokenizer', 'tokenizer_config'].map((name) =>
  JSON.parse(readFileSync(join(directory, `${name}.json`), 'utf8')),
);
const config = checkpoint.text_config ?? checkpoint;
const weights = openSync(join(directory, 'model.safetensors'), 'r');

function read(start: number, end: number): Buffer {
  const bytes = Buffer.alloc(end - start);
  if (readSync(weights, bytes, 0, bytes.length, start) < bytes.length) throw new Error('The checkpoint is cut short.');
  return bytes;
}

const u32 = (value: number): Buffer => Buffer.from(Uint32Array.of(value).buffer);
const u64 = (value: number): Buffer => Buffer.from(BigUint64Array.of(BigInt(value)).buffer);
const text = (value: string): Buffer => Buffer.concat([u64(Buffer.byteLength(value)), Buffer.from(value)]);
const padded = (bytes: Buffer): Buffer => Buffer.concat([bytes], Math.ceil(bytes.length / ALIGNMENT) * ALIGNMENT);
const integer = (value: number): Buffer[] => [u32(VALUE.uint32), u32(value)];
const float = (value: number): Buffer[] => [u32(VALUE.float32), Buffer.from(Float32Array.of(value).buffer)];
const string = (value: string): Buffer[] => [u32(VALUE.string), text(value)];
const array = (type: number, items: Buffer[]): Buffer[] => [u32(VALUE.array), u32(type), u64(items.length), ...items];

function metadata(): Record<string, Buffer[]> {
  const tokens: string[] = [];
  for (const [token, id] of Object.entries<number>(tokenizer.model.vocab)) tokens[id] = token;
  for (const { id, content } of tokenizer.added_tokens) tokens[id] = content;
  const special = new Set(tokenizer.added_tokens.map((token: { id: number }) => token.id));
  const types = tokens.map((_, id) => u32(special.has(id) ? TOKEN.control : TOKEN.normal));
  return {
    'general.architecture': string('llama'),
    'llama.block_count': integer(config.num_hidden_layers),
    'llama.context_length': integer(config.max_position_embeddings),
    'llama.embedding_length': integer(config.hidden_size),
    'llama.feed_forward_length': integer(config.intermediate_size),
    'llama.attention.head_count': integer(config.num_attention_heads),
    'llama.attention.head_count_kv': integer(config.num_key_value_heads),
    'llama.attention.layer_norm_rms_epsilon': float(config.rms_norm_eps),
    'llama.rope.freq_base': float(config.rope_theta),
    'tokenizer.chat_template': string(chat.chat_template),
    'tokenizer.ggml.model': string('gpt2'),
    'tokenizer.ggml.pre': string('smollm'),
    'tokenizer.ggml.tokens': array(VALUE.string, tokens.map(text)),
    'tokenizer.ggml.token_type': array(VALUE.int32, types),
    'tokenizer.ggml.merges': array(
      VALUE.string,
      tokenizer.model.merges.map((merge: string | string[]) => text([merge].flat().join(' '))),
    ),
    'tokenizer.ggml.bos_token_id': integer(config.bos_token_id),
    'tokenizer.ggml.eos_token_id': integer(tokens.indexOf(chat.eos_token)),
    'tokenizer.ggml.add_bos_token': [u32(VALUE.bool), Buffer.of(0)],
  };
}

function buildVisionMetadata(): Record<string, Buffer[]> {
  const vision = checkpoint.vision_config;
  const halves = array(VALUE.float32, Array<Buffer>(3).fill(float(0.5)[1]!));
  const isTrue = [u32(VALUE.bool), Buffer.of(1)];
  return {
    'general.architecture': string('clip'),
    'clip.has_vision_encoder': isTrue,
    'clip.use_gelu': isTrue,
    'clip.projector_type': string('idefics3'),
    'clip.vision.projection_dim': integer(config.hidden_size),
    'clip.vision.projector.scale_factor': integer(checkpoint.scale_factor),
    'clip.vision.image_size': integer(vision.image_size),
    // The checkpoint's own value is 2048, which makes 13 tiles of a page instead of 5.
    'clip.vision.preproc_image_size': integer(1024),
    'clip.vision.patch_size': integer(vision.patch_size),
    'clip.vision.embedding_length': integer(vision.hidden_size),
    'clip.vision.feed_forward_length': integer(vision.intermediate_size),
    'clip.vision.block_count': integer(vision.num_hidden_layers),
    'clip.vision.attention.head_count': integer(vision.num_attention_heads),
    'clip.vision.attention.layer_norm_epsilon': float(vision.layer_norm_eps),
    'clip.vision.image_mean': halves,
    'clip.vision.image_std': halves,
  };
}

/** Transformers rotates the two halves of a head against each other; llama.cpp rotates neighbouring rows. */
function interleave(bytes: Buffer, rows: number): Buffer {
  const head = config.hidden_size / config.num_attention_heads;
  const width = bytes.length / rows;
  return Buffer.concat(
    Array.from({ length: rows }, (_, row) => {
      const within = row % head;
      const source = row - within + (within >> 1) + (within % 2) * (head / 2);
      return bytes.subarray(source * width, (source + 1) * width);
    }),
  );
}

/** llama.cpp wants its norms as float32, whose upper half is the bfloat16. */
function widen(bytes: Buffer): Buffer {
  return Buffer.from(
    Uint32Array.from({ length: bytes.length / 2 }, (_, at) => bytes.readUInt16LE(at * 2) << 16).buffer,
  );
}

const dataStart = 8 + Number(read(0, 8).readBigUInt64LE());
const allTensors = Object.entries<Tensor>(JSON.parse(read(8, dataStart).toString())).filter(([, { shape }]) => shape);
const isFloat32 = (name: string, shape: number[]): boolean => shape.length === 1 || VISION_TENSOR.test(name);

function writeGguf(path: string, metadata: Record<string, Buffer[]>, tensors: [string, Tensor][]): void {
  const fields = Object.entries(metadata);
  const header = [Buffer.from('GGUF'), u32(3), u64(tensors.length), u64(fields.length)];
  for (const [key, value] of fields) header.push(text(key), Buffer.concat(value));
  let offset = 0;
  for (const [name, { shape, data_offsets: range }] of tensors) {
    const renamed = Object.entries({ ...NAMES, ...VISION_NAMES }).reduce(
      (result, [from, to]) => result.replace(from, to),
      name,
    );
    const type = isFloat32(name, shape) ? TENSOR.f32 : TENSOR.bf16;
    header.push(text(renamed), u32(shape.length), ...shape.toReversed().map(u64), u32(type), u64(offset));
    offset += (range[1] - range[0]) * (type === TENSOR.f32 ? 2 : 1);
  }
  writeFileSync(path, padded(Buffer.concat(header)));
  for (const [name, { shape, data_offsets: range }] of tensors) {
    const bytes = read(dataStart + range[0], dataStart + range[1]);
    if (isFloat32(name, shape)) appendFileSync(path, widen(bytes));
    else appendFileSync(path, /[qk]_proj/.test(name) ? interleave(bytes, shape[0]!) : bytes);
  }
}

writeGguf(
  output,
  metadata(),
  allTensors.filter(([name]) => !VISION_TENSOR.test(name)),
);
if (visionOutput)
  writeGguf(
    visionOutput,
    buildVisionMetadata(),
    allTensors.filter(([name]) => VISION_TENSOR.test(name)),
  );
