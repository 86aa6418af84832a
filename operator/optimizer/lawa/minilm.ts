import { hash, randomUUID } from 'node:crypto';
import { mkdir, readFile, rename, writeFile } from 'node:fs/promises';
import { homedir } from 'node:os';
import { dirname, join } from 'node:path';
import { ApwaError } from '../../api/errors.ts';

const REPOSITORY = 'Xenova/all-MiniLM-L6-v2';
const DOWNLOAD_TIMEOUT_MS = 300_000;
const SHA256 = {
  'tokenizer.json': 'da0e79933b9ed51798a3ae27893d3c5fa4a201126cef75586296df9b4d2c62a0',
  'onnx/model_quantized.onnx': 'afdb6f1a0e45b715d0bb9b11772f032c399babd23bfc31fed1c170afc848bdb1',
};
type ModelFile = keyof typeof SHA256;

async function downloadFile(file: ModelFile): Promise<Buffer> {
  const url = `${process.env.HF_ENDPOINT ?? 'https://huggingface.co'}/${REPOSITORY}/resolve/main/${file}`;
  const response = await fetch(url, { signal: AbortSignal.timeout(DOWNLOAD_TIMEOUT_MS) });
  if (!response.ok) throw new Error(`HTTP ${response.status}`);
  const data = Buffer.from(await response.arrayBuffer());
  if (hash('sha256', data) !== SHA256[file]) throw new Error('SHA-256 checksum mismatch');
  return data;
}

async function loadFile(file: ModelFile): Promise<Buffer> {
  const cacheDirectory = join(process.env.XDG_CACHE_HOME ?? join(homedir(), '.cache'), 'apwa', 'minilm');
  const path = join(process.env.APWA_EMBEDDING_MODEL ?? cacheDirectory, file);
  const cachedData = await readFile(path).catch(() => undefined);
  if (cachedData && hash('sha256', cachedData) === SHA256[file]) return cachedData;
  try {
    const [data, tempPath] = [await downloadFile(file), `${path}.${randomUUID()}`];
    await mkdir(dirname(path), { recursive: true });
    await writeFile(tempPath, data);
    await rename(tempPath, path);
    return data;
  } catch (error) {
    throw new ApwaError(
      'EmbeddingModelMissing',
      `Cannot fetch ${file} of ${REPOSITORY} from Hugging Face (${(error as Error).message}). Set APWA_EMBEDDING_MODEL to a directory with a copy of that model.`,
    );
  }
}

/** Returns the model's files, and downloads them on first use. The Dockerfile calls this too. */
export async function loadMiniLm(): Promise<{ tokenizer: Buffer; weights: Buffer }> {
  const [tokenizer, weights] = await Promise.all([loadFile('tokenizer.json'), loadFile('onnx/model_quantized.onnx')]);
  return { tokenizer, weights };
}
