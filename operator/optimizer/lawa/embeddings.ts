import { readFile } from 'node:fs/promises';
import { createRequire } from 'node:module';
import { Tokenizer } from '@huggingface/tokenizers';
import { env, InferenceSession, Tensor } from 'onnxruntime-web/wasm';
import type { GraphAgent } from '../../api/v1alpha1/graph.ts';
import { loadMiniLm } from './minilm.ts';
import type { Embeddings } from './transformer.ts';

/**
 * Sentence-BERT's maximum sequence length. The name comes first, so agents with the same long preamble still differ.
 */
const MAX_TOKENS = 256;

/** Embeds each agent's name and system prompt as a unit vector: the mean of MiniLM's token states. */
export async function embedAgents(agents: Pick<GraphAgent, 'name' | 'system'>[]): Promise<Embeddings> {
  const files = await loadMiniLm();
  const tokenizer = new Tokenizer(JSON.parse(files.tokenizer.toString()) as object, {});
  env.wasm.numThreads = 1;
  env.wasm.wasmBinary = await readFile(
    createRequire(import.meta.url).resolve('onnxruntime-web/ort-wasm-simd-threaded.wasm'),
  );
  const session = await InferenceSession.create(files.weights);
  const embeddings: Embeddings = new Map();
  for (const { name, system } of agents) {
    const allIds: number[] = tokenizer.encode(`${name}: ${system}`).ids;
    const ids = allIds.toSpliced(MAX_TOKENS - 1, allIds.length - MAX_TOKENS);
    const buildTensor = (mapId: (id: number) => number): Tensor =>
      new Tensor('int64', BigInt64Array.from(ids.map(mapId), BigInt), [1, ids.length]);
    const { last_hidden_state: states } = await session.run({
      input_ids: buildTensor((id) => id),
      attention_mask: buildTensor(() => 1),
      token_type_ids: buildTensor(() => 0),
    });
    const width = states!.dims[2]!;
    const total = Array<number>(width).fill(0);
    (states!.data as Float32Array).forEach((value, i) => (total[i % width]! += value));
    const length = Math.hypot(...total);
    embeddings.set(
      name,
      total.map((value) => value / length),
    );
  }
  await session.release();
  return embeddings;
}
