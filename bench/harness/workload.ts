import { writeFile } from 'node:fs/promises';
import type { ChatCompletionCreateParamsNonStreaming } from 'openai/resources';

export const SYSTEM = 'Replace each piece of personal data with its type in brackets.';
export const SCHEMA = {
  type: 'object',
  required: ['redacted'],
  properties: { redacted: { type: 'string' } },
  additionalProperties: false,
};
export const PARAMETERS = { temperature: 0, max_tokens: 256 };

export const createRowText = (row: number): string =>
  `Ticket ${row}: please call me back about the refund for my last order. ` +
  'The parcel came late, the box was open, and two of the three items that I had paid for were missing.';

export async function writeRows(path: string, rows: number): Promise<void> {
  await writeFile(
    path,
    Array.from({ length: rows }, (_, id) => `${JSON.stringify({ id, text: createRowText(id) })}\n`).join(''),
  );
}

/** What a hand-written client sends for a row, given by number or as text. */
export const buildRequest = (row: number | string): ChatCompletionCreateParamsNonStreaming => ({
  model: 'simulated',
  messages: [
    { role: 'system', content: SYSTEM },
    { role: 'user', content: typeof row === 'string' ? row : createRowText(row) },
  ],
  response_format: { type: 'json_schema', json_schema: { name: 'answer', strict: true, schema: SCHEMA } },
  ...PARAMETERS,
});

export const manifest = (kind: string, name: string, spec: object): string =>
  `---\n${JSON.stringify({ apiVersion: 'apwa.dev/v1alpha1', kind, metadata: { name }, spec })}\n`;

export const buildModelManifest = (baseURL: string, concurrency: number, more: object = {}): string =>
  manifest('Model', 'simulated', {
    baseURL,
    model: 'simulated',
    parameters: PARAMETERS,
    limits: { concurrency },
    ...more,
  });

export const buildTemplateManifest = (name: string, prompt: string): string =>
  manifest('SubtaskTemplate', name, { model: 'simulated', system: SYSTEM, prompt, output: { schema: SCHEMA } });

/** The same work for apwa: the job "redact" reads the table "tickets" and publishes "redacted". */
export function manifests(baseURL: string, concurrency: number, more: object = {}): string {
  const job = manifest('AgentJob', 'redact', {
    steps: [{ name: 'clean', template: 'redact', forEach: 'tickets' }],
    outputs: [{ name: 'redacted', contract: { rowsMatch: 'tickets' } }],
    ...more,
  });
  return buildModelManifest(baseURL, concurrency) + buildTemplateManifest('redact', '{{ text }}') + job;
}
