import { readFile } from 'node:fs/promises';
import type { ClientOptions } from 'openai';
import type { ChatCompletion, ChatCompletionCreateParamsNonStreaming } from 'openai/resources';

export interface Group {
  name: string;
  /** Positions in the level below. */
  children: number[];
}

/** What every contender but apwa is given, as a JSON file. */
export interface Work {
  url: string;
  concurrency: number;
  /** JSON lines with a `text`: one request each. */
  input: string;
  /** Then one request for each group, from the bottom up. A flat map has none. */
  levels: Group[][];
}

export type Call = (request: ChatCompletionCreateParamsNonStreaming) => Promise<ChatCompletion>;

type Endpoint = Pick<Work, 'url' | 'concurrency'>;

async function sdk(baseURL: string, options: ClientOptions): Promise<Call> {
  const { OpenAI } = await import('openai');
  const openai = new OpenAI({ baseURL, apiKey: 'none', ...options });
  return (request) => openai.chat.completions.create(request);
}

export const clients = {
  sdk: ({ url }: Endpoint) => sdk(url, {}),
  async pooled({ url, concurrency }: Endpoint): Promise<Call> {
    const { Pool, fetch } = await import('undici');
    const dispatcher = new Pool(new URL(url).origin, { connections: concurrency });
    return sdk(url, { fetch, fetchOptions: { dispatcher } } as unknown as ClientOptions);
  },
  async undici({ url, concurrency }: Endpoint): Promise<Call> {
    const { Pool } = await import('undici');
    const { origin, pathname: path } = new URL(`${url}/chat/completions`);
    const pool = new Pool(origin, { connections: concurrency });
    const headers = { 'content-type': 'application/json' };
    return async (request) => {
      const response = await pool.request({ method: 'POST', path, headers, body: JSON.stringify(request) });
      return (await response.body.json()) as ChatCompletion;
    };
  },
};

export async function readWork(path: string): Promise<Work & { texts: string[] }> {
  const work: Work = JSON.parse(await readFile(path, 'utf8'));
  const lines = (await readFile(work.input, 'utf8')).trimEnd().split('\n');
  return { ...work, texts: lines.map((line) => JSON.parse(line).text) };
}

export const buildGroupPrompt = (name: string, answers: string[]): string => [name, ...answers].join('\n');

export const extractOutput = ({ choices }: ChatCompletion): string => JSON.parse(choices[0]!.message.content!).redacted;
