// A plain loop over the openai SDK, which retries a 429 after its Retry-After. Usage: loop.ts WORK OUTPUT
import { writeFile } from 'node:fs/promises';
import OpenAI from 'openai';
import { readWork, type Work } from '../clients/work.ts';

const [workPath, outputPath] = process.argv.slice(2) as [string, string];
const { url, concurrency, texts, system, schema } = (await readWork(workPath)) as Work & {
  texts: string[];
  system: string;
  schema: Record<string, unknown>;
};
const openai = new OpenAI({ baseURL: url, apiKey: 'none', maxRetries: 1000 });
const queue = texts.entries();
const lines: string[] = [];
await Promise.all(
  Array.from({ length: concurrency }, async () => {
    for (const [id, text] of queue) {
      const { choices } = await openai.chat.completions.create({
        model: 'large',
        messages: [
          { role: 'system', content: system },
          { role: 'user', content: text },
        ],
        response_format: { type: 'json_schema', json_schema: { name: 'answer', strict: true, schema } },
      });
      lines.push(`${JSON.stringify({ id, ...JSON.parse(choices[0]!.message.content!) })}\n`);
    }
  }),
);
await writeFile(outputPath, lines);
